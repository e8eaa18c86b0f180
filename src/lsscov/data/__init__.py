"""Bins, their alignment and rebinning, and measured data vectors."""
