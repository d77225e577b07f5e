"""Reordered layouts small enough for tests, at which passes would not pay for themselves."""

from unittest import mock

from blocksparse.patterns._reorder import planner as _planner


def free_passes():
    """A context, or a decorator, within which `reorder=True` takes any pass that saves scores."""
    return mock.patch.multiple(_planner, FURTHER_PASS_KEYS=0, _GATHER_KEYS=0)


def reordered(pattern, *lengths, block_size):
    with free_passes():
        return pattern.layout(*lengths, block_size=block_size, reorder=True)
