"""Which attention modules of a model take a setting, and why the others stay exact."""

import contextlib
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from blocksparse._backends.torch.private import unhook
from blocksparse._transformers import configs, layouts, live, private, settings, survey
from blocksparse._transformers.survey import Place

_SURVEY = "_blocksparse_survey"
_ONE_WAY = "it is two-way, and the pattern is one-way"
_ONLY_A_TOLERANCE = "there is only a tolerance"
_OWN_ATTENTION = "it does not use Transformers' AttentionInterface"


@functools.lru_cache(4096)
def _matches(name: str, glob: str) -> bool:
    """The module itself, or one that it lies in."""
    outer = itertools.accumulate(name.split("."), "{}.{}".format)
    return any(fnmatch.fnmatchcase(x, glob) for x in outer)


@torch.compiler.assume_constant_result
def _is_named(number: int, name: str | None, alias: str | None) -> bool:
    globs = settings.by_number[number].modules
    if globs is None:
        return True
    if name is None:
        raise ValueError(
            "modules needs the names of a model's modules, so give the model its attention by "
            "set_attn_implementation"
        )
    return any(_matches(n, x) for n in (name, alias or name) for x in globs)


def is_named(number: int, place: Place) -> bool:
    """By the setting's `modules`, if it has any. That is all that a tolerance asks."""
    return _is_named(number, place.name, place.alias)


@torch.compiler.assume_constant_result
def _why_unrestricted(
    number: int,
    name: str | None,
    alias: str | None,
    layer: int | None,
    role: str,
    in_causal_model: bool,
) -> str:
    setting = settings.by_number[number]
    if not setting.is_sparse:
        return "there is no tolerance, pattern or top_blocks"
    if setting.restricts and role not in (survey.CAUSAL, survey.TWO_WAY):
        return role
    if not _is_named(number, name, alias):
        return "modules does not name it"
    if not setting.restricts:
        return _ONLY_A_TOLERANCE
    if setting.top_blocks is not None:
        return ""
    if setting.pattern_of(layer) is None:
        return "its layer has no pattern"
    is_left_alone = role == survey.TWO_WAY and in_causal_model and setting.modules is None
    if is_left_alone and layouts.is_one_way(number, layer):
        return _ONE_WAY
    return ""


def why_unrestricted(number: int, place: Place, role: str) -> str:
    """Empty if the module takes the setting's pattern or `top_blocks`."""
    return _why_unrestricted(
        number, place.name, place.alias, place.layer, role, place.in_causal_model
    )


@torch.compiler.assume_constant_result
def _unmatched_glob(number: int, *names: str) -> str | None:
    globs = settings.by_number[number].modules or ()
    return next((x for x in globs if not any(_matches(name, x) for name in names)), None)


@torch.compiler.assume_constant_result
def _is_sparse(number: int) -> bool:
    return settings.by_number[number].is_sparse


@torch.compiler.assume_constant_result
def _has_globs(number: int) -> bool:
    return settings.by_number[number].modules is not None


class Survey(NamedTuple):
    """Of the outermost model, which shares it with the models in it. Pickles name this class."""

    model: str
    configs: list[Any]  # that name an implementation for some part
    places: list[Place]

    def _check_globs(self, name: str) -> None:
        places = [x for x in self.places if x.implementation == name]
        names = [n for x in places for n in (x.name, x.alias) if n]
        glob = _unmatched_glob(settings.numbers[name], *names)
        if places and glob is not None:
            raise ValueError(
                f"modules has '{glob}', which matches no attention module of {self.model} that "
                f"uses '{name}'. Those have names such as '{places[0].name}'."
            )

    def _why_unused(self, name: str) -> str:
        """Empty if some module is sparse under the name."""
        number, reasons = settings.numbers[name], set()
        if _has_globs(number):
            self._check_globs(name)
        for place in self.places:  # after each call of the model, so it stops at the first
            if place.implementation != name:
                continue
            reason = why_unrestricted(number, place, place.role)
            if reason in ("", _ONLY_A_TOLERANCE):
                return ""
            reasons.add(reason)
        if self.places and not reasons:
            return f"{_OWN_ATTENTION}, or has configs that set_attn_implementation did not reach"
        return "; ".join(sorted(reasons)) or _OWN_ATTENTION

    def refuse_if_dense(self, names: Iterable[Any]) -> None:
        """If there are sparse settings among the names, some module must take one of them."""
        ours = [x for x in names if x in settings.numbers and _is_sparse(settings.numbers[x])]
        reasons = [self._why_unused(name) for name in ours]
        if ours and all(reasons):
            raise ValueError(
                f"no attention module of {self.model} would be sparse under '{ours[0]}': "
                f"{reasons[0]}"
            )


def _after_model(model: PreTrainedModel, *_: Any) -> None:
    """A model under construction cannot be judged, since it may become part of another."""
    found = getattr(model, _SURVEY)
    found.refuse_if_dense({private.name_of(x) for x in found.configs})


@contextlib.contextmanager
def building(kind: type) -> Iterator[None]:
    """Some older models look their attention's class up by the name, in a dict of their own."""
    try:
        yield
    except KeyError as error:
        name = error.args[0] if error.args else None
        if not isinstance(name, str) or name not in settings.numbers:
            raise
        raise ValueError(
            f"{kind.__name__} cannot be built with '{name}', since some of its attention does not "
            "use Transformers' AttentionInterface"
        ) from error


def ours_in(requested: Any) -> list[str]:
    """Our names in what `attn_implementation` takes."""
    if isinstance(requested, dict):
        return [name for x in requested.values() for name in ours_in(x)]
    return [requested] if isinstance(requested, str) and requested in settings.numbers else []


def adopt(model: PreTrainedModel, requested: Any = None) -> None:
    """Surveys a model that has one of our names. Those in `requested` are judged at once."""
    asked = ours_in(requested)
    if not asked and not configs.any_ours(configs.held_in(model)):
        return
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    named = [x.config for x in models] + [*configs.parts(model.config).values()]
    places = survey.mark(model)
    if places:  # a config that only holds others keeps its name when they are all given new ones
        named = [x for x in named if not configs.parts(x)] + [x.config for x in places]
    found = Survey(type(model).__name__, configs.distinct(named), places)
    for each in models:
        if _SURVEY not in vars(each):
            each.register_forward_hook(_after_model)
        setattr(each, _SURVEY, found)
    for name in asked:
        found.refuse_if_dense([name])


def is_surveyed(model: PreTrainedModel) -> bool:
    return _SURVEY in vars(model)


def _release(model: PreTrainedModel) -> None:
    survey.unmark(model)
    for module in model.modules():
        if vars(module).pop(_SURVEY, None) is not None:
            unhook(module, _after_model)


def refresh() -> None:
    """After a name has changed: just the models that have one of ours are surveyed."""
    for model in live.outermost():
        has_ours = configs.any_ours(configs.held_in(model))
        if has_ours and not is_surveyed(model):
            adopt(model)
        elif is_surveyed(model) and not has_ours:
            _release(model)


def texts_of(config: Any) -> list[str]:
    """What the models that hold this config make of its attention, in the words of `summary`."""
    own = configs.declared(config)
    surveys = [getattr(x, _SURVEY) for x in live.outermost() if is_surveyed(x)]
    places = [x for found in surveys for x in found.places if configs.is_among(x.config, own)]
    try:
        return [_text(x) for x in places]
    except Exception:  # from a function of the layer, which must not keep a model from being saved
        return []


def would_be_spared(model: PreTrainedModel) -> bool:
    """Whether only the lack of causal attention makes this model take its one-way pattern."""
    places, name = survey.places_in(model).values(), private.name_of(model.config)
    if name not in settings.numbers or any(x.in_causal_model for x in places):
        return False
    number = settings.numbers[name]
    reasons = {_why_unrestricted(number, x.name, x.alias, x.layer, x.role, True) for x in places}
    return _ONE_WAY in reasons and "" not in reasons


def _text(place: Place, is_training: bool = False) -> str:
    setting = settings.named(place.implementation)
    if setting is None:
        return f"exact: it uses {place.implementation}"
    number, texts = settings.numbers[str(place.implementation)], []
    if not (reason := why_unrestricted(number, place, place.role)):
        count = setting.top_blocks
        texts.append(f"top_blocks={count}" if count else repr(setting.pattern_of(place.layer)))
    if setting.tolerance and is_named(number, place):
        tolerance = f"tolerance={setting.tolerance}"
        if is_training:
            unused = f"{tolerance} applies only in eval()"
            return f"{texts[0]}; {unused}" if texts else f"exact: {unused}"
        texts.append(tolerance)
    return ", ".join(texts) or f"exact: {reason}"


def _innermost(names: Iterable[str]) -> set[str]:
    names = set(names)
    return names - {x[:end] for x in names for end, letter in enumerate(x) if letter == "."}


def summary(model: torch.nn.Module) -> dict[str, str]:
    modules = dict(model.named_modules())
    places: dict[torch.nn.Module, Place] = {}
    for module in reversed(modules.values()):  # so that the outermost model has the last word
        if isinstance(module, PreTrainedModel):
            places |= survey.places_in(module)
    texts = {
        name: _text(survey.marked(x) or places[x], x.training)
        for name, x in modules.items()
        if x in places
    }
    # Only a class's name marks attention that a model computes itself. No result depends on it.
    own = _innermost([*texts, *(n for n, x in modules.items() if "Attention" in type(x).__name__)])
    return {
        name: texts.get(name, f"exact: {_OWN_ATTENTION}")
        for name in modules
        if name in texts or (name in own and not any(name.startswith(f"{x}.") for x in texts))
    }
