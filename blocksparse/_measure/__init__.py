"""Timed calls of the kernels, and of whole steps against dense attention."""
