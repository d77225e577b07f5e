"""A model's settings in its `config.json`, which is a stored format.

`attn_implementation` is Transformers' own key, with a name for the model and for each sub-config.
Ours get a prefix that no registered name has, so the file does not load without this module. The
key `blocksparse` has the version and the settings, with null for one that has no text.
"""

import itertools
from typing import Any

import transformers

from blocksparse._transformers import registry, settings
from blocksparse._transformers.settings import Setting
from blocksparse.patterns import Pattern

VERSION = 1
_KEY, _NAMES = "blocksparse", "attn_implementation"
_PREFIX = "import blocksparse.transformers for "


def _as_json(setting: Setting) -> dict[str, Any] | None:
    pattern = setting.pattern
    if pattern is not None and not (isinstance(pattern, Pattern) and pattern._has_text):
        return None
    return {**setting._asdict(), "pattern": None if pattern is None else repr(pattern)}


def _names(config: Any, found: dict[str, Any]) -> Any:
    """A name, or a dict as `attn_implementation` takes. Others' implementations are not stored."""
    name, own = config._attn_implementation, None
    if (setting := settings.named(name)) is not None and setting.is_sparse:
        found[name], own = _as_json(setting), _PREFIX + name
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    names = {key: _names(x, found) for key, x in parts.items() if x is not None}
    return own if all(x == own for x in names.values()) else {"": own, **names}


def entries(config: Any) -> dict[str, Any]:
    """For the config's dict. There are none unless some part of the model is sparse."""
    found: dict[str, Any] = {}
    names = _names(config, found)
    return {_NAMES: names, _KEY: {"version": VERSION, "settings": found}} if found else {}


def _registered(name: str, fields: dict[str, Any] | None) -> str:
    """A name in use for something else stays so, since other models depend on it."""
    registry.check_name(name)
    if fields is None:
        return name
    setting = settings.checked(**fields)
    taken = transformers.AttentionInterface()
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    free = next(x for x in names if x not in taken or settings.named(x) == setting)
    if free not in taken:
        registry.add(free, setting)
    return free


def _renamed(names: Any, stored: dict[str, Any]) -> Any:
    if isinstance(names, dict):
        return {key: _renamed(x, stored) for key, x in names.items()}
    if not isinstance(names, str) or not names.startswith(_PREFIX):
        return names
    name = names.removeprefix(_PREFIX)
    return _registered(name, stored[name])


def restored(config: dict[str, Any], is_overridden: bool) -> dict[str, Any]:
    """A config's dict as Transformers can read it. Registers the settings that it names."""
    if _KEY not in config:
        return config
    config = dict(config)
    stored, names = config.pop(_KEY), config.pop(_NAMES, None)
    if is_overridden or names is None:
        return config
    try:
        if stored["version"] != VERSION:
            raise ValueError(
                f"it has version {stored['version']!r}, and this release reads {VERSION}"
            )
        return {**config, _NAMES: _renamed(names, stored["settings"])}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"cannot read the entry '{_KEY}' of the model's config ({error}). Pass "
            "attn_implementation to load the model without it."
        ) from error
