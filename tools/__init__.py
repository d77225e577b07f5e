"""Programs for the developers, which tests and benchmarks may import."""
