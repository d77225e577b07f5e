"""Builds the native parts of the package. `setup.py` calls this; it is not installed."""
