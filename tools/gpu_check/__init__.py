"""`make gpu-check`. Its driver imports nothing of blocksparse, which it has yet to build."""
