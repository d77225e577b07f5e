"""Each of PyTorch's private interfaces that we use, so that a new release fails here by name.

Those that only Hugging Face models need are in tests/transformers/test_private_torch.py.
"""

import pytest

from blocksparse import Selection

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from blocksparse._backends.torch import private  # noqa: E402
from tests.backends.torch.test_eager import Watching, WatchingFunctions  # noqa: E402

X = torch.ones(2)


def within(context):
    def run(function):
        with context():
            function(X)

    return run


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("dispatch_modes", within(Watching)),
        ("function_modes", within(WatchingFunctions)),
        ("in_transform", lambda f: torch.vmap(f)(X)),
        ("in_functionalize", lambda f: torch.func.functionalize(torch.vmap(f))(X)),
        ("in_forward_ad", within(torch.autograd.forward_ad.dual_level)),
        ("is_any_autocast_enabled", within(lambda: torch.autocast("cpu"))),
        ("is_jit_tracing", lambda f: torch.jit.trace(f, X, check_trace=False)),
        ("is_profiling", within(torch.autograd.profiler.profile)),
        ("proxy_mode", lambda f: make_fx(f)(X)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_active(name, run):
    ask, answers = getattr(private, name), []
    run(lambda x: answers.append(bool(ask())) or x + 1)
    assert answers == [True] and not ask()


def test_modes_only_set_device():
    with torch.device("meta"):
        assert private.modes_only_set_device()
        with WatchingFunctions():
            assert not private.modes_only_set_device()


def test_may_hook_saved_tensors():
    with torch.autograd.graph.save_on_cpu():
        assert private.may_hook_saved_tensors()
    assert torch.__version__ < "2.8" or not private.may_hook_saved_tensors()


def test_empty_on_cpu():
    with torch.device("meta"), torch.inference_mode():
        x = private.empty_on_cpu((2, 3), (1, 2), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert x.is_cpu and x.is_inference()


def test_fake_mode():
    modes = [private.fake_mode(X)]
    with FakeTensorMode() as mode:
        torch.vmap(lambda x: modes.append(private.fake_mode(x)) or x)(torch.ones(2))
    assert modes == [None, mode]


def test_below_autograd():
    library, x = torch.library.Library("blocksparse_test", "DEF"), X.clone().requires_grad_()
    library.define("twice(Tensor x) -> Tensor")
    twice = torch.ops.blocksparse_test.twice.default
    library.impl("twice", lambda x: 2 * x, "CPU")
    library.impl(
        "twice", lambda *x: private.below_autograd(twice, *x), "Autograd", with_keyset=True
    )
    assert twice(x).tolist() == [2, 2] and not twice(x).requires_grad


def test_register_pytree_node_and_register_pytree_flatten_spec():
    """`selection_trees.py` calls these while torch is imported, too early for `private`."""
    from torch.fx._pytree import tree_flatten_spec
    from torch.utils._pytree import tree_flatten

    selection = Selection(torch.zeros(1, 1, 1, 1, dtype=torch.int32), 8)
    (leaf,), spec = tree_flatten(selection)
    assert leaf is selection.blocks is tree_flatten_spec(selection, spec)[0]


def test_never_compiled():
    ask = private.never_compiled(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x * ask(), backend="eager")(X).tolist() == [0, 0]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_is_known_true(is_dynamic):
    torch.compiler.reset()
    compile_ = torch.compile(backend="eager", fullgraph=True, dynamic=is_dynamic)
    is_known = compile_(lambda x: x * private.is_known_true(x.shape[0] < 5))(X).all()
    assert is_known == (not is_dynamic and torch.__version__ >= "2.8")
