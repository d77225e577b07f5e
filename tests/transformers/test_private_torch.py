"""The private interfaces of PyTorch that only a Hugging Face model needs, each by its name."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from blocksparse._backends.torch import private


class Overriding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        return "overridden"


def test_assert_async():
    private.assert_on_device(torch.tensor(True), "sound")
    with pytest.raises(RuntimeError, match="unsound"):
        private.assert_on_device(torch.tensor(False), "unsound")


def test_statically_known_true():
    def note(x):
        answers.extend(
            private.holds_for_all_sizes(fact) for fact in (x.shape[0] > 0, x.shape[0] < 9)
        )

    answers = [private.holds_for_all_sizes(True)]
    make_fx(note, tracing_mode="symbolic")(torch.ones(5))
    assert answers == [True, True, False]


def test_tree_map_only():
    assert private.map_instances(int, str, ([1, 0.5], {"a": 2})) == (["1", 0.5], {"a": "2"})


def test_disable_current_modes():
    with torch._subclasses.FakeTensorMode():
        assert private.fake_mode(torch.ones(1)) is not None
        with private.without_dispatch_modes():
            assert private.fake_mode(torch.ones(1)) is None


def test_disable_torch_function():
    with torch.device("meta"), private.without_overrides():
        assert torch.ones(1).is_cpu


def test_disable_torch_function_subclass():
    x = torch.ones(2).as_subclass(Overriding)
    assert x.sum() == "overridden"
    with private.without_subclass_overrides():
        assert x.sum() == 2


def test_a_modules_dicts_of_forward_hooks():
    def hook(*_):
        raise AssertionError

    module = torch.nn.Identity()
    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_forward_hook(hook)
    private.unhook(module := copy.deepcopy(module), hook)
    assert vars(module) == vars(torch.nn.Identity())
