"""A model's settings in its `config.json`, which is a stored format.

`attn_implementation` is Transformers' own key, with a name for the model and for each sub-config.
Ours get a prefix that no registered name has, so the file does not load without this module. The
key `blocksparse` has the version and the settings, with null for one that has no text. A sub-config
that is sparse has both keys too, since its tower can be loaded alone.

Version 2 adds a setting's `tolerance`. Without one we write version 1, for older releases.
"""

import inspect
import itertools
from typing import Any

import transformers

from blocksparse._transformers import configs, private, registry, scope, settings
from blocksparse._transformers.settings import Setting
from blocksparse.patterns import Pattern

VERSIONS = (1, 2)
_KEY, _NAMES = "blocksparse", "attn_implementation"
_PREFIX = "import blocksparse.transformers for "


def _fields(setting: Setting) -> dict[str, Any] | None:
    pattern = setting.pattern
    if pattern is not None and not (isinstance(pattern, Pattern) and pattern._has_text):
        return None
    fields = {**setting._asdict(), "pattern": None if pattern is None else repr(pattern)}
    if not setting.tolerance:
        del fields["tolerance"]
    return fields


def fields_of(name: Any) -> dict[str, Any] | None:
    return _fields(settings.by_number[settings.numbers[name]])


def _entry(found: dict[str, Setting]) -> dict[str, Any]:
    fields = {name: _fields(x) for name, x in found.items()}
    has_tolerance = any("tolerance" in (x or ()) for x in fields.values())
    return {"version": 2 if has_tolerance else 1, "settings": fields}


def _names(config: Any, found: dict[str, Any]) -> Any:
    """A name, or a dict as `attn_implementation` takes. Others' implementations are not stored."""
    name, own = configs.sparse_name_of(config), None
    if name is not None:
        found[name], own = settings.named(name), _PREFIX + name
    names = {key: _names(x, found) for key, x in configs.parts(config).items()}
    return own if all(x == own for x in names.values()) else {"": own, **names}


def _has_entries(values: Any) -> bool:
    entry = values.get(_KEY) if isinstance(values, dict) else None
    return isinstance(entry, dict) and "version" in entry


def _without_entries(values: Any) -> Any:
    """At any depth."""
    if not _has_entries(values):
        return values
    return {key: _without_entries(x) for key, x in values.items() if key not in (_KEY, _NAMES)}


def _as_their_model_has_them(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Alone, a tower would take a one-way pattern that its model spares it."""
    values = dict(values)
    for key, part in configs.parts(config).items():
        if not _has_entries(own := values.get(key)):
            continue
        texts, found = scope.texts_of(part), dict[str, Any]()
        values[key] = _as_their_model_has_them(part, values[key])
        if texts and all(x.startswith("exact") for x in texts):
            values[key] = _without_entries(own)
        elif texts and all(x.startswith(("exact", "tolerance")) for x in texts):
            _names(part, found)
            values[key][_KEY] = _entry({name: x.unrestricted() for name, x in found.items()})
    return values


def with_entries(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The config's dict. It is as it was unless some part of the model is sparse."""
    found: dict[str, Any] = {}
    names = _names(config, found)
    if not found:
        return values
    return _as_their_model_has_them(config, values) | {_NAMES: names, _KEY: _entry(found)}


def registered(name: str, fields: dict[str, Any] | None) -> str:
    """A name in use for something else stays so, since other models depend on it."""
    registry.check_name(name)
    if fields is None or (name in settings.numbers and fields_of(name) == fields):
        return name
    return _under_a_free_name(name, settings.checked(**fields))


def _under_a_free_name(name: str, setting: Setting) -> str:
    taken = transformers.AttentionInterface()
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    free = next(x for x in names if x not in taken or settings.named(x) == setting)
    if free not in taken:
        registry.add(free, setting)
    return free


def spare_a_lone_encoder(model: Any) -> None:
    """An encoder with no sub-config, loaded from a model whose one-way pattern had spared it."""
    saved = getattr(transformers, (model.config.architectures or [""])[0], None)
    had_decoder = saved and "decoder_input_ids" in inspect.signature(saved.forward).parameters
    if had_decoder and scope.would_be_spared(model):
        name = str(private.name_of(model.config))
        setting = settings.by_number[settings.numbers[name]].unrestricted()
        model.set_attn_implementation(_under_a_free_name(name, setting))


def _renamed(names: Any, stored: dict[str, Any]) -> Any:
    if isinstance(names, dict):
        return {key: _renamed(x, stored) for key, x in names.items()}
    if not isinstance(names, str) or not names.startswith(_PREFIX):
        return names
    name = names.removeprefix(_PREFIX)
    return registered(name, stored[name])


def overridden(config: dict[str, Any], requested: Any) -> tuple[dict[str, Any], Any]:
    """A config's dict and `attn_implementation`, of which a dict changes only what it names."""
    if not _has_entries(config):
        return config, None if requested == {} else requested
    if isinstance(requested, str):
        return _without_entries(config), requested
    config, requested = restored(config), requested or {}
    names = config.get(_NAMES)
    if not requested:
        return config, names
    return config, (names if isinstance(names, dict) else {"": names}) | requested


def restored(config: dict[str, Any]) -> dict[str, Any]:
    """A config's dict as Transformers can read it. Registers the settings that it names."""
    if not _has_entries(config):
        return config
    if config.get(_NAMES) is None:
        return _without_entries(config)
    config = dict(config)
    stored, names = config.pop(_KEY), config.pop(_NAMES)
    try:
        if stored["version"] not in VERSIONS:
            raise ValueError(
                f"it has version {stored['version']!r}, and this release reads {VERSIONS}"
            )
        return {**config, _NAMES: _renamed(names, stored["settings"])}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"cannot read the entry '{_KEY}' of the model's config ({error}). Pass "
            "attn_implementation to load the model without it."
        ) from error
