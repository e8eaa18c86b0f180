"""The `lsscov` command. Libraries load inside each subcommand, so that --help is quick."""
