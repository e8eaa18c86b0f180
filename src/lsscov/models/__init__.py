"""Predictions for the power spectrum."""
