"""Reads any model's configs, also custom ones that hold plain dicts or skip their base's setup."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedConfig

from blocksparse._transformers import settings
from blocksparse._transformers.private import name_of


def sparse_name_of(config: Any) -> str | None:
    setting = settings.named(name := name_of(config))
    return name if setting is not None and setting.is_sparse else None


def any_ours(configs: Iterable[Any]) -> bool:
    return any(name_of(x) in settings.numbers for x in configs)


def parts(config: Any) -> dict[str, Any]:
    found = {key: getattr(config, key, None) for key in getattr(config, "sub_configs", None) or ()}
    return {key: x for key, x in found.items() if isinstance(x, PreTrainedConfig)}


def declared(config: Any) -> list[Any]:
    """It and its sub-configs at any depth, which is all that `config.json` has a place for."""
    return [config, *(x for part in parts(config).values() for x in declared(part))]


def distinct(configs: Iterable[Any]) -> list[Any]:
    return [*{id(x): x for x in configs}.values()]


def is_among(config: Any, configs: Iterable[Any]) -> bool:
    return any(config is x for x in configs)


def held_in(model: torch.nn.Module) -> list[Any]:
    held = distinct(vars(x).get("config") for x in model.modules())
    return distinct(x for top in held if isinstance(top, PreTrainedConfig) for x in declared(top))
