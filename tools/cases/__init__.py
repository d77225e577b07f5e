"""Cases for the raw ops, and their float64 oracle. They need only NumPy, SciPy and ml_dtypes."""
