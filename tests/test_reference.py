"""The reference is made from docstrings, so each public name needs one."""

import importlib
import inspect

import pytest

NEEDS = {
    "blocksparse": "numpy",
    "blocksparse.patterns": "numpy",
    "blocksparse.keras": "keras",
    "blocksparse.torch": "torch",
    "blocksparse.jax": "jax",
    "blocksparse.transformers": "transformers",
}


def public_things(module):
    for name in module.__all__:
        yield name, (thing := getattr(module, name))
        for owner in thing.__mro__ if inspect.isclass(thing) else ():
            for member, value in vars(owner).items():
                is_ours = owner.__module__.startswith("blocksparse") and not member.startswith("_")
                is_an_override = any(hasattr(base, member) for base in owner.__bases__)
                if (
                    is_ours
                    and not is_an_override
                    and (inspect.isroutine(value) or isinstance(value, property))
                ):
                    yield f"{name}.{member}", getattr(thing, member)


@pytest.mark.parametrize("name", NEEDS)
def test_every_public_name_has_a_docstring(name):
    pytest.importorskip(NEEDS[name])
    things = dict(public_things(importlib.import_module(name)))
    assert things and [name for name, thing in things.items() if not inspect.getdoc(thing)] == []
