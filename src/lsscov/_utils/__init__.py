"""Validation, threads and linear algebra."""
