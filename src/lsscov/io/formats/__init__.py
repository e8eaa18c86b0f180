"""One module for each file format. `lsscov.io.registry` lists them."""
