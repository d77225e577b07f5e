"""From one call of a model's attention function to the calls of the fused op."""
