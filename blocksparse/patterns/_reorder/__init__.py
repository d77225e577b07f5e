"""The optional third stage: orders of the tokens in which a rule fills fewer blocks."""
