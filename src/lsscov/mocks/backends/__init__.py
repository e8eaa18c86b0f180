"""Backends that distribute the accumulation over processes."""
