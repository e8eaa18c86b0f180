"""Adapters for samplers. Each module imports the library that it is named after."""
