"""The ops in PyTorch."""
