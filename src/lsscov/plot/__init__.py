"""Figures. Each function returns a Matplotlib `Figure`, and leaves pyplot's state alone."""
