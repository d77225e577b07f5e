"""A forward call and a training step, sparse and dense, in each framework."""
