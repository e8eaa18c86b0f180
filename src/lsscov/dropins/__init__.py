"""Look-alikes of NumPy and SciPy functions."""
