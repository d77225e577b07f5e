"""A release of Transformers that changes something that we rely on fails here, by its name."""

import inspect
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from blocksparse._transformers import private
from tests.transformers import test_indexed, tiny, zoo
from tests.transformers.test_stored import STORED, load

# For each wrapped method, something that a user does and that must go through it.
WRAPPED = {
    (PreTrainedModel, "from_pretrained"): lambda _: load(STORED),
    (PreTrainedModel, "_from_config"): lambda x: transformers.AutoModel.from_config(x.config),
    (PreTrainedModel, "post_init"): lambda x: type(x)(x.config),
    (PreTrainedModel, "set_attn_implementation"): lambda x: x.set_attn_implementation("sdpa"),
    (PreTrainedModel, "__getstate__"): pickle.dumps,
    (PreTrainedModel, "__setstate__"): lambda x: pickle.loads(pickle.dumps(x)),
    (PreTrainedConfig, "__post_init__"): lambda x: type(x.config)(),
    (PreTrainedConfig, "_attn_implementation"): lambda _: load(STORED, attn_implementation="sdpa"),
    (PreTrainedConfig, "to_dict"): lambda x: x.config.to_json_string(use_diff=False),
    (PreTrainedConfig, "to_diff_dict"): lambda x: x.config.to_json_string(),
    (PreTrainedConfig, "from_dict"): lambda _: transformers.AutoConfig.from_pretrained(STORED),
}


def wrap_all(around):
    both = dict.fromkeys(["init", "switch", "dump", "load"], around)
    private.wrap_model(read=around, build=around, **both)
    private.wrap_config(**both)


def test_every_wrapped_method_is_listed(monkeypatch):
    wrapped = set()
    monkeypatch.setattr(private, "_wrap", lambda owner, name, _: wrapped.add((owner, name)))
    wrap_all(None)
    assert wrapped == set(WRAPPED)


@pytest.mark.parametrize(("owner", "name"), WRAPPED)
def test_a_wrapped_method_is_still_called(owner, name, monkeypatch):
    model, calls = tiny.model(), []

    def around(original, /, *args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, inspect.getattr_static(owner, name))  # to undo the wrapping
    private._wrap(owner, name, around)
    WRAPPED[owner, name](model)
    assert calls


def test_attn_implementation_internal_renames_one_config():
    config = zoo.build(zoo.config_of("clip"), "eager").config
    private.rename(config, "sdpa")
    assert [private.name_of(x) for x in (config, config.text_config)] == ["sdpa", "eager"]


def test_can_record_outputs_declares_cross_attention():
    declared = private.declared_cross_attention(zoo.build(zoo.config_of("bart"), "eager").decoder)
    assert declared.layer_name == "encoder_attn"
    assert private.declared_cross_attention(tiny.model().model) is None


@pytest.mark.parametrize("name", sorted(private.INTERFACE))
def test_attention_modules_name_the_interface(name):
    forward = inspect.unwrap(type(tiny.model().model.layers[0].self_attn).forward)
    assert name in forward.__code__.co_names


@pytest.mark.parametrize("name", [*sorted(private.CAUSAL_MASKS), private.MASK_FROM_INDICES])
def test_the_functions_that_make_masks(name):
    assert inspect.isfunction(getattr(masking_utils, name))


def test_an_indexer_and_its_block_size():
    dense, indexed = (x.self_attn for x in test_indexed.minimax(16).layers)
    assert [private.has_indexer(x) for x in (dense, indexed)] == [False, True]
    assert private.indexer_block_size(indexed) == 16


def test_build_selection_mask_ignores_what_lies_outside():
    flags = private.selection_mask(torch.tensor([[2, -1, 0, 4]]), 4)
    assert flags.tolist() == [[True, False, True, False]]


def test_create_compression_mask_counts_real_tokens():
    config, real = test_indexed.minimax(16).config, torch.tensor([[0, 1, 0, 1, 1]])
    cache = transformers.StaticCache(config, 7)
    counts = masking_utils.create_compression_mask(config, torch.empty(1, 5, 0), real, cache)
    q_offset, flags = private.read_counts(counts, 2, 7)
    assert (q_offset, flags.tolist()) == (3, [[0, 1, 0, 1, 1, 0, 0]])


@pytest.mark.parametrize("name", [*private.KEY_SOURCES, private.JOINED_MASK])
def test_some_model_has_the_parameter(name):
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert any(f"  {name}: ".encode() in x.read_bytes() for x in files)
