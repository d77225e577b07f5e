"""Every way in which a model comes by a name, or loses it."""

import copy
import pickle
import sys

import pytest
import torch
import transformers

from blocksparse._transformers import scope
from blocksparse.transformers import register, summary
from tests.transformers import tiny, zoo
from tests.transformers.test_like_eager import encoder_decoder
from tests.transformers.tiny import LENGTH, STREAMING, TOKENS, assert_close
from tools.harness.processes import run

WINDOW = "window(3, 3)"
load = transformers.AutoModelForCausalLM.from_pretrained


def assert_only_the_decoder_streams(model, stock):
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    want = stock(**inputs, decoder_attention_mask=tiny.additive(tiny.streaming(LENGTH)))
    assert_close(model(**inputs).logits, want.logits)


@pytest.mark.parametrize("through", ["another model", "the config"])
def test_a_model_whose_config_takes_a_name(through):
    model, name = copy.deepcopy(encoder_decoder("bart")), register("shared", STREAMING, 8)
    stock = tiny.exact(model)
    if through == "the config":
        model.config._attn_implementation = name
    else:
        type(model)(model.config).set_attn_implementation(name)
    assert_only_the_decoder_streams(model, stock)


def test_a_model_with_its_own_attention_whose_config_takes_a_name():
    model = tiny.model("mpnet", transformers.AutoModel)
    model.config._attn_implementation = register("direct", WINDOW)
    with pytest.raises(ValueError, match="AttentionInterface"):
        model(TOKENS)


@pytest.mark.parametrize("is_registered_first", [False, True])
def test_a_pickle_that_has_only_a_name(is_registered_first):
    model, name = encoder_decoder("bart"), f"only_a_name_{is_registered_first}"
    stock = tiny.exact(model)
    model.config._attn_implementation_internal = name
    data = pickle.dumps(model)
    assert b"blocksparse" not in data
    if is_registered_first:
        register(name, STREAMING, 8)
    again = pickle.loads(data)
    if not is_registered_first:
        register(name, STREAMING, 8)
    assert_only_the_decoder_streams(again, stock)


def test_custom_configs_are_left_alone(tmp_path):
    class HoldsADict(transformers.PreTrainedConfig):
        sub_configs = {"text_config": transformers.AutoConfig}  # noqa: RUF012

        def __init__(self, text_config=None, **others):
            super().__init__(**others)
            self.text_config = text_config

    class SkipsItsBase(transformers.PreTrainedConfig):
        def __init__(self):
            self.width = 3

    class Model(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.linear = torch.nn.Linear(2, 2)
            self.post_init()

    Model(HoldsADict({"width": 3}, blocksparse=True)).save_pretrained(tmp_path)
    again = HoldsADict.from_pretrained(tmp_path)
    assert again.text_config == {"width": 3} and again.blocksparse is True
    assert '"width": 3' in repr(SkipsItsBase())


def test_none_keeps_what_is_stored(tmp_path):
    model = tiny.ours(tiny.model(), STREAMING)
    model.save_pretrained(tmp_path)
    for again in (
        load(tmp_path, attn_implementation=None),
        type(model).from_pretrained(tmp_path, attn_implementation=None),
        type(model)._from_config(copy.deepcopy(model.config), attn_implementation=None),
    ):
        assert set(summary(again).values()) == {STREAMING}


def test_none_still_resets_another_implementation(tmp_path):
    model = tiny.model()
    model.config.attn_implementation = "eager"
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, attn_implementation=None)
    assert again.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("pattern", "of_vision"), [(WINDOW, WINDOW), (STREAMING, None)])
def test_a_tower_that_is_loaded_alone(pattern, of_vision, tmp_path):
    model = zoo.build(zoo.config_of("clip"), register("towers", pattern, 8))
    model.save_pretrained(tmp_path)
    text = transformers.CLIPTextModel.from_pretrained(tmp_path)
    assert set(summary(text).values()) == {pattern}
    assert_close(text(TOKENS)[0], model.text_model(TOKENS)[0])
    vision = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    assert set(summary(vision).values()) == {of_vision or "exact: it uses sdpa"}
    assert summary(type(model).from_pretrained(tmp_path)) == summary(model)
    for given, want in ("sdpa", set()), ({"vision_config": "sdpa"}, {pattern}):
        again = type(model).from_pretrained(tmp_path, attn_implementation=given)
        assert set(summary(again).values()) == {"exact: it uses sdpa", *want}


@pytest.mark.parametrize("pattern", [None, STREAMING])
def test_a_tower_that_is_loaded_alone_keeps_its_tolerance(pattern, tmp_path):
    model = zoo.build(zoo.config_of("clip"), register("towers", pattern, tolerance=0.1))
    model.save_pretrained(tmp_path)
    vision = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    assert set(summary(vision).values()) == {"tolerance=0.1"}
    assert summary(type(model).from_pretrained(tmp_path)) == summary(model)


@pytest.mark.parametrize(
    "kind", [transformers.T5EncoderModel, transformers.AutoModelForTextEncoding]
)
@pytest.mark.parametrize(
    "options",
    [{"pattern": STREAMING}, {"pattern": STREAMING, "tolerance": 0.1}, {"pattern": WINDOW}],
)
@torch.no_grad()
def test_an_encoder_that_is_loaded_alone_does_what_it_did_in_its_model(kind, options, tmp_path):
    whole = tiny.ours(encoder_decoder("t5"), block_size=8, **options)
    whole.save_pretrained(tmp_path)
    encoder = kind.from_pretrained(tmp_path)
    assert_close(encoder(TOKENS)[0], whole.encoder(TOKENS)[0])
    assert ("tolerance=0.1" in summary(encoder).values()) == ("tolerance" in options)

    asked = kind.from_pretrained(tmp_path, attn_implementation=register("asked", STREAMING))
    asked.save_pretrained(tmp_path / "alone")
    for model in asked, kind.from_pretrained(tmp_path / "alone"):
        assert set(summary(model).values()) == {STREAMING}


def test_a_tower_that_is_set_alone(tmp_path):
    model = zoo.build(zoo.config_of("clip"), "sdpa")
    model.text_model.set_attn_implementation(register("one_tower", WINDOW))
    model.save_pretrained(tmp_path)
    assert summary(type(model).from_pretrained(tmp_path)) == summary(model)
    assert WINDOW in summary(model).values()


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_part_with_no_sub_config_is_refused(kind):
    model = encoder_decoder(kind)
    before = summary(model)
    with pytest.raises(ValueError, match=r"modules='(model\.)?encoder'"):
        model.get_encoder().set_attn_implementation(register("part", WINDOW))
    assert summary(model) == before


@pytest.mark.parametrize("pattern", [None, STREAMING])
def test_a_refusal_changes_nothing(pattern):
    model = tiny.ours(tiny.model(), pattern) if pattern else tiny.model()
    want, stored = model(TOKENS).logits, model.config.to_json_string()
    with pytest.raises(ValueError, match="nope"):
        model.set_attn_implementation(register("refused", WINDOW, modules="nope"))
    assert torch.equal(model(TOKENS).logits, want) and model.config.to_json_string() == stored
    assert scope.is_surveyed(model) == bool(pattern)


def test_a_config_through_a_dict_and_a_file(tmp_path):
    model = tiny.ours(tiny.model(), STREAMING)
    kind, file = type(model.config), tmp_path / "config.json"
    model.config.to_json_file(file)
    values = model.config.to_dict()
    for config in kind.from_dict(values), kind(**values), kind.from_json_file(file):
        again = type(model)(config)
        assert set(summary(again).values()) == {STREAMING}
        again.set_attn_implementation("sdpa")
        assert "blocksparse" not in config.to_json_string()


def test_a_pickle_keeps_its_setting_until_the_model_is_dense():
    model = tiny.ours(tiny.model(), STREAMING, 8)
    want, data = model(TOKENS).logits, pickle.dumps(model)
    assert copy.deepcopy(model).config._attn_implementation == model.config._attn_implementation
    register(model.config._attn_implementation, WINDOW)
    again = pickle.loads(data)
    assert torch.equal(again(TOKENS).logits, want)
    again.set_attn_implementation("sdpa")
    assert b"blocksparse" not in pickle.dumps(again)


@pytest.mark.slow
def test_pickles_in_a_fresh_process(tmp_path):
    """The dense one is there before the import, which the sparse one makes."""
    stock = encoder_decoder("bart")
    model = tiny.ours(stock, STREAMING, 8)
    want = model(TOKENS, decoder_input_ids=TOKENS).logits.detach()
    for name, x in {"dense": stock, "sparse": (model, TOKENS, want)}.items():
        torch.save(x, tmp_path / name)
    code = """
import sys, torch
dense = torch.load(sys.argv[1] + "/dense", weights_only=False)
assert "blocksparse" not in sys.modules
sparse, tokens, want = torch.load(sys.argv[1] + "/sparse", weights_only=False)
dense.config._attn_implementation = sparse.config._attn_implementation
for model in sparse, dense:
    print(torch.allclose(model(tokens, decoder_input_ids=tokens).logits, want, atol=1e-5))
"""
    assert run(sys.executable, "-c", code, tmp_path).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("glob", ["model.layers.1.*", "layers.1.*"])
def test_a_glob_fits_with_and_without_a_head(glob, tmp_path):
    model = tiny.ours(tiny.model(), STREAMING, 8, modules=glob)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert [x == STREAMING for x in summary(base).values()] == [False, True]
    assert_close(base(TOKENS)[0], model.model(TOKENS)[0])
