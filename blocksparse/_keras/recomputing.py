"""Dropout that stays the same when Keras runs a call again for its gradient.

The recomputed function may be a whole block around the layer, and Keras tells no layer inside that
it runs a second time. So Keras's `remat` is wrapped, to keep the seeds of each call's first run.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import private

_Function = Callable[..., Any]


class _Record:
    """Of one call of a recomputed function."""

    def __init__(self) -> None:
        self.seeds: dict[tuple[Any, int], Tensor] = {}  # by generator and number of the draw
        self.draws = collections.Counter[Any]()  # so far in the current run
        self.new_draws = collections.Counter[Any]()  # by which each generator has yet to advance


class _Running(threading.local):
    records: tuple[_Record, ...] = ()  # the outermost first


_running = _Running()
_has_generators = False


def new_generator(seed: int | None) -> Any:
    global _has_generators
    _has_generators = True
    return keras.random.SeedGenerator(seed)


def _state_after(generator: Any, draws: int) -> Tensor:
    return ops.add(generator.state, ops.convert_to_tensor([0, draws], generator.state.dtype))


def _refuse_pytorchs_own_checkpoint() -> None:
    import torch
    from torch.utils.module_tracker import ModuleTracker

    if not torch.compiler.is_compiling() and ModuleTracker().is_bw:
        raise RuntimeError(
            "torch.utils.checkpoint is recomputing a BlocksparseAttention with dropout, which "
            "would drop other weights than the first time; use keras.remat or keras.RematScope"
        )


def next_seed(generator: Any) -> Tensor:
    records = _running.records
    if not records:
        if keras.backend.backend() == "torch":
            _refuse_pytorchs_own_checkpoint()
        return generator.next()
    places = [(x.seeds, (generator, x.draws[generator])) for x in records]
    seed = next((seeds[key] for seeds, key in places if key in seeds), None)
    if seed is None:
        # JAX allows no change of state in here, so the generator advances afterwards.
        seed = _state_after(generator, records[0].new_draws[generator])
        records[0].new_draws[generator] += 1
    for record, (seeds, key) in zip(records, places, strict=True):
        seeds[key] = seed
        record.draws[generator] += 1
    return seed


def _recording_costs() -> bool:
    """Eager JAX traces each new function anew, and PyTorch's compiler breaks its graph.

    Elsewhere all calls are recorded, since the first layer may be built inside one.
    """
    if keras.backend.backend() == "torch":
        import torch

        return torch.compiler.is_compiling()
    return keras.backend.backend() == "jax"


def _keeping_seeds(remat: Callable[[_Function], _Function], function: _Function) -> _Function:
    plain = remat(function)

    @functools.wraps(plain, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _has_generators and _recording_costs():
            return plain(*args, **kwargs)
        record = _Record()

        def run(*args: Any, **kwargs: Any) -> Any:
            outer = _running.records
            record.draws.clear()
            _running.records = (*outer, record)
            try:
                return function(*args, **kwargs)
            finally:
                _running.records = outer

        results = remat(run)(*args, **kwargs)
        for generator, draws in record.new_draws.items():
            generator.state.assign(_state_after(generator, draws))
        return results

    return call


def keep_seeds_in_remat() -> None:
    private.wrap_remat(lambda remat: functools.partial(_keeping_seeds, remat))


def of_floats_alone(remat: Callable[[_Function], _Function], function: _Function) -> _Function:
    """`remat(function)`, but flags stay Python's, and a tensor that is given twice stays one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # The second run comes after Keras has left the scope that casts the weights.
        casting = private.casting_weights_as_now()
        floats = {
            id(x): x
            for x in keras.tree.flatten((args, kwargs))
            if ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype)
        }

        def of_floats(*tensors: Tensor, **_: Any) -> Any:
            given = dict(zip(floats, tensors, strict=True))
            new = keras.tree.map_structure(lambda x: given.get(id(x), x), (args, kwargs))
            with casting():
                return function(*new[0], **new[1])

        return remat(of_floats)(*floats.values())

    return call
