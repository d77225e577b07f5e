"""Functions that take the arguments of a framework's own attention, and call the fused op."""
