"""Runs the CUDA kernels' machine code without a GPU. docs/testing.md says what that shows."""
