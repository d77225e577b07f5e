"""Registers things with a framework as soon as it is imported, and imports none."""

import logging
from collections.abc import Callable
from types import ModuleType

import wrapt


def after_import(framework: str, register: Callable[[ModuleType], None], failure: str) -> None:
    """An error is logged after `failure`, since the importing program may not use us at all."""

    def hook(module: ModuleType) -> None:
        try:
            register(module)
        except Exception as error:
            logging.getLogger("blocksparse").warning("%s: %s", failure, error)

    wrapt.register_post_import_hook(hook, framework)
