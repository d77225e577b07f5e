"""Our attention and the peers', as functions that can be timed."""
