"""What the tests share. It needs only NumPy, SciPy and ml_dtypes."""
