"""What the GPU check, the benchmarks and the tests share to run and report their work."""
