"""A forward pass and a training step, sparse and dense, in each framework."""
