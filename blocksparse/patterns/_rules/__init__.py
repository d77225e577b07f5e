"""The first stage: what a pattern means for one head at given lengths."""
