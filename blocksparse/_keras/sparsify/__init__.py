"""Makes the self-attention of a whole model sparse, in place, and keeps it so when it is saved."""
