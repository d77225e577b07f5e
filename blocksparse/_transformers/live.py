"""The models that exist.

A config does not know the models that share it, nor a model the one that it lies in. Keeping that
here leaves nothing of ours in a dense model, its copies and its pickles.
"""

import gc
import weakref

from transformers import PreTrainedModel

_models: weakref.WeakValueDictionary[int, PreTrainedModel] = weakref.WeakValueDictionary()


def add(model: PreTrainedModel) -> None:
    _models[id(model)] = model


def add_existing() -> None:
    """Those that were made before the import. One that is being unpickled is still empty."""
    for x in gc.get_objects():
        if issubclass(type(x), PreTrainedModel) and "config" in vars(x):
            add(x)


def outermost() -> list[PreTrainedModel]:
    models = [*_models.values()]
    inner = {id(x) for model in models for x in model.modules() if x is not model}
    return [x for x in models if id(x) not in inner]


def _holder(model: PreTrainedModel) -> PreTrainedModel:
    return next((x for x in outermost() if any(m is model for m in x.modules())), model)


def around(model: PreTrainedModel) -> PreTrainedModel:
    """The outermost model that it lies in, or itself."""
    if _holder(model) is model:
        return model
    gc.collect()  # a holder that was dropped must not count
    return _holder(model)
