"""Fits, the bin-width scan, the inversion of w(theta) and forecasts."""
