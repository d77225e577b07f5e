"""`set_attn_implementation` either gives a model that can be saved as it is, or changes nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from blocksparse._transformers import configs, live, private, scope, survey


def _refuse_if_not_its_own(
    part: PreTrainedModel, whole: PreTrainedModel, changed: list[Any]
) -> None:
    inside, stored = set(part.modules()), configs.declared(whole.config)
    outside = [x.config for module, x in survey.places_in(whole).items() if module not in inside]
    if any(configs.is_among(x, outside) for x in changed):
        why = "it shares its config with other attention modules"
    elif changed and not any(configs.is_among(x, stored) for x in changed):
        why = "its config is not saved with the model"
    else:
        return
    path = next(name for name, x in whole.named_modules() if x is part)
    raise ValueError(
        f"'{path}' of {type(whole).__name__} cannot change its sparse attention alone, since "
        f"{why}. Set the whole model, and choose its parts by register(..., modules='{path}')."
    )


@contextlib.contextmanager
def checked(model: PreTrainedModel, requested: Any) -> Iterator[None]:
    live.add(model)
    held = configs.held_in(model)
    if not scope.ours_in(requested) and not configs.any_ours(held):
        yield
        return
    before = [(x, private.name_of(x), configs.sparse_name_of(x)) for x in held]
    whole = live.around(model)
    try:
        yield
        if whole is not model:
            changed = [x for x, _, name in before if configs.sparse_name_of(x) != name]
            _refuse_if_not_its_own(model, whole, changed)
        scope.adopt(whole, requested)
    except BaseException:
        for config, name, _ in before:
            private.rename(config, name)
        raise
    finally:
        scope.refresh()
