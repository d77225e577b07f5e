"""Which attention modules of a model take a setting, and why the others stay exact."""

import contextlib
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from blocksparse._transformers import layouts, settings, survey
from blocksparse._transformers.survey import Place

_SURVEY = "_blocksparse_survey"
_OWN_ATTENTION = "it does not use Transformers' AttentionInterface"


@functools.lru_cache(4096)
def _matches(name: str, glob: str) -> bool:
    """The module itself, or one that it lies in."""
    outer = itertools.accumulate(name.split("."), "{}.{}".format)
    return any(fnmatch.fnmatchcase(x, glob) for x in outer)


@torch.compiler.assume_constant_result
def _why_exact(
    number: int, name: str | None, layer: int | None, role: str, in_causal_model: bool
) -> str:
    setting = settings.by_number[number]
    if not setting.is_sparse:
        return "there is neither a pattern nor top_blocks"
    if role not in (survey.CAUSAL, survey.TWO_WAY):
        return role
    if setting.modules is not None:
        if name is None:
            raise ValueError(
                "modules needs the names of a model's modules, so give the model its attention by "
                "set_attn_implementation"
            )
        if not any(_matches(name, x) for x in setting.modules):
            return "modules does not name it"
    if setting.top_blocks is not None:
        return ""
    if setting.pattern_of(layer) is None:
        return "its layer has no pattern"
    is_left_alone = role == survey.TWO_WAY and in_causal_model and setting.modules is None
    if is_left_alone and layouts.is_one_way(number, layer):
        return "it is two-way, and the pattern is one-way"
    return ""


def why_exact(number: int, place: Place, role: str) -> str:
    """Empty if the module takes the setting."""
    return _why_exact(number, place.name, place.layer, role, place.in_causal_model)


@torch.compiler.assume_constant_result
def _unmatched_glob(number: int, *names: str) -> str | None:
    globs = settings.by_number[number].modules or ()
    return next((x for x in globs if not any(_matches(name, x) for name in names)), None)


@torch.compiler.assume_constant_result
def _is_sparse(number: int) -> bool:
    return settings.by_number[number].is_sparse


class Survey(NamedTuple):
    """Of the outermost model, which shares it with the models in it. Pickles name this class."""

    model: str
    configs: list[Any]  # that name an implementation for some part
    places: list[Place]

    def _why_unused(self, name: str) -> str:
        """Empty if some module is sparse under the name."""
        number = settings.numbers[name]
        places = [x for x in self.places if x.implementation == name]
        glob = _unmatched_glob(number, *[x.name for x in places])
        if places and glob is not None:
            raise ValueError(
                f"modules has '{glob}', which matches no attention module of {self.model} that "
                f"uses '{name}'. Those have names such as '{places[0].name}'."
            )
        reasons = set()
        for place in places:
            reason = why_exact(number, place, place.role)
            if not reason:
                return ""
            reasons.add(reason)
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
    found.refuse_if_dense({x._attn_implementation for x in found.configs})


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


def _names_in(requested: Any) -> Iterator[Any]:
    if isinstance(requested, dict):
        for x in requested.values():
            yield from _names_in(x)
    else:
        yield requested


def adopt(model: PreTrainedModel, requested: Any = None) -> None:
    """Surveys a model that has one of our names. Those in `requested` are judged at once."""
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    configs = [x.config for x in models]
    configs += [x for name in model.config.sub_configs if (x := getattr(model.config, name, None))]
    asked = [x for x in _names_in(requested) if x in settings.numbers]
    if not asked and not any(x._attn_implementation in settings.numbers for x in configs):
        return
    places = survey.mark(model)
    if places:  # a config that only holds others keeps its name when they are all given new ones
        configs = [x for x in configs if not x.sub_configs] + [x.config for x in places]
    found = Survey(type(model).__name__, [*{id(x): x for x in configs}.values()], places)
    for each in models:
        if not hasattr(each, _SURVEY):
            each.register_forward_hook(_after_model)
        setattr(each, _SURVEY, found)
    for name in asked:
        found.refuse_if_dense([name])


def _text(place: Place) -> str:
    setting = settings.named(place.implementation)
    if setting is None:
        return f"exact: it uses {place.implementation}"
    if reason := why_exact(settings.numbers[str(place.implementation)], place, place.role):
        return f"exact: {reason}"
    if setting.top_blocks is not None:
        return f"top_blocks={setting.top_blocks}"
    return repr(setting.pattern_of(place.layer))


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
        name: _text(survey.marked(x) or places[x]) for name, x in modules.items() if x in places
    }
    # Only a class's name marks attention that a model computes itself. No result depends on it.
    own = _innermost([*texts, *(n for n, x in modules.items() if "Attention" in type(x).__name__)])
    return {
        name: texts.get(name, f"exact: {_OWN_ATTENTION}")
        for name in modules
        if name in texts or (name in own and not any(name.startswith(f"{x}.") for x in texts))
    }
