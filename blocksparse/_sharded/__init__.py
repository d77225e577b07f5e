"""Attention over one sequence that is dealt out to several devices."""
