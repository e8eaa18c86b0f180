"""Readers, which yield the mocks of a source in batches."""
