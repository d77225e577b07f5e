"""What `save_pretrained` stores of a sparse model."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import transformers

from blocksparse import patterns
from blocksparse._transformers import settings
from blocksparse.transformers import register, summary
from tests.transformers import tiny, zoo
from tests.transformers.tiny import LENGTH, STREAMING, TOKENS, assert_close
from tools.harness.processes import run

STORED = Path(__file__).parents[1] / "data" / "hugging_face_v1"
load = transformers.AutoModelForCausalLM.from_pretrained


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_the_first_format_opens():
    model, exact = load(STORED), load(STORED, attn_implementation="eager").double()
    assert summary(model) == {"model.layers.0.self_attn": STREAMING}
    want = exact(TOKENS, attention_mask=tiny.additive(tiny.streaming(LENGTH)))
    assert_close(model(TOKENS).logits, want.logits)


def test_the_second_format_opens():
    config = transformers.AutoConfig.from_pretrained(STORED.with_name("hugging_face_v2"))
    assert summary(load(STORED, config=config)) == {
        "model.layers.0.self_attn": f"{STREAMING}, tolerance=0.05"
    }


@pytest.mark.parametrize(("tolerance", "version"), [(0, 1), (0.05, 2)])
def test_only_a_tolerance_needs_the_second_format(tolerance, version, tmp_path):
    model = load(STORED)
    model.set_attn_implementation(
        register("stored", STREAMING, 8, tolerance=tolerance, modules="*.self_attn")
    )
    model.save_pretrained(tmp_path)
    got, want = (
        json.loads((x / "config.json").read_text())["blocksparse"]
        for x in (tmp_path, STORED.with_name(f"hugging_face_v{version}"))
    )
    assert got == want


def test_a_stored_pickle_of_a_whole_model_opens():
    """It has that folder's weights, and names our hooks and the classes of our survey."""
    model = pickle.loads(STORED.with_suffix(".pickle").read_bytes())
    assert summary(model) == {"model.layers.0.self_attn": STREAMING}
    exact = load(STORED, attn_implementation="eager").double()
    want = exact(TOKENS, attention_mask=tiny.additive(tiny.streaming(LENGTH)))
    assert_close(model(TOKENS).logits, want.logits)


@pytest.mark.parametrize("options", [{"pattern": STREAMING, "modules": "*.1.*"}, {"top_blocks": 3}])
def test_a_saved_model_comes_back_sparse_though_its_name_has_changed(options, tmp_path):
    model = tiny.ours(tiny.model(), block_size=8, **options)
    want = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    name = register(model.config._attn_implementation, "window(1, 0)")
    load(tmp_path).save_pretrained(tmp_path / "again")
    for folder in tmp_path, tmp_path / "again":
        assert_close(load(folder)(TOKENS).logits, want)
        assert_close(transformers.LlamaForCausalLM.from_pretrained(folder)(TOKENS).logits, want)
    assert settings.named(name).pattern == patterns.window(1, 0)


def test_a_model_that_is_dense_again_stores_nothing(tmp_path):
    for name in "sdpa", register("plain"):
        model = load(STORED)
        model.set_attn_implementation(name)
        model.save_pretrained(tmp_path)
        stored = json.loads((tmp_path / "config.json").read_text())
        assert not stored.keys() & {"blocksparse", "attn_implementation"}


def test_one_tower_alone(tmp_path):
    model = zoo.build(zoo.config_of("llava"), "sdpa")
    model.set_attn_implementation({"text_config": register("tower", "window(5, 5)")})
    model.save_pretrained(tmp_path)
    assert summary(transformers.AutoModel.from_pretrained(tmp_path)) == summary(model)
    assert set(summary(model).values()) == {"window(5, 5)", "exact: it uses sdpa"}


@pytest.mark.parametrize(
    "pattern", [patterns.from_function(lambda i, j: i - j < 4), lambda _: STREAMING]
)
def test_a_setting_with_no_text_is_saved_by_name(pattern, tmp_path):
    model = tiny.ours(tiny.model(), pattern, 8)
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    name, file = model.config._attn_implementation, tmp_path / "config.json"
    file.write_text(file.read_text().replace(name, "never_registered"))
    with pytest.raises(ValueError, match="never_registered"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 3}, "version 3"), ({"settings": {}}, "cannot read")]
)
def test_an_entry_that_cannot_be_read(change, message, tmp_path):
    load(STORED).save_pretrained(tmp_path)
    edit(tmp_path, lambda config: config["blocksparse"].update(change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    assert load(tmp_path, attn_implementation="sdpa").config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_a_fresh_process_needs_the_import():
    code = """
import sys, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except ValueError as error:
    print(error)
from blocksparse.transformers import summary
print(summary(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])))
"""
    refusal, opened = run(sys.executable, "-c", code, STORED).stdout.splitlines()
    assert "import blocksparse.transformers" in refusal and STREAMING in opened
