"""Each type of model takes a pattern rightly, or is refused. None runs dense in silence."""

import pytest
import torch

from blocksparse.transformers import register
from tests.transformers import tiny, zoo

pytestmark = pytest.mark.slow

SPARSE = """
albert apertus arcee aria aya_vision bart beit bert bert-generation biogpt bitnet blenderbot
camembert clip_text_model clip_vision_model codegen cohere cohere2 ctrl data2vec-text deepseek_v2
deepseek_v3 deit diffllama dinov2 dinov3_vit distilbert doge dpt electra ernie ernie4_5 ernie4_5_moe
esm eurobert exaone4 falcon flex_olmo fuyu gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm
glm4 glm4_moe got_ocr2 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe helium
hunyuan_v1_dense idefics2 idefics3 ijepa internvl jetmoe layoutlm lfm2 llama llama4_text llava
llava_next longt5 m2m_100 markuplm mbart minicpm3 minimax ministral mistral mistral3 mixtral mllama
mobilebert modernbert modernbert-decoder moshi mt5 nanochat nemotron nllb-moe nomic_bert olmo olmo2
olmo3 olmoe opt paligemma pegasus persimmon phi phi3 phimoe plbart qwen2 qwen2_audio qwen2_moe qwen3
qwen3_moe qwen3_vl roberta seed_oss siglip_vision_model smollm3 smolvlm splinter starcoder2
switch_transformers t5 t5gemma t5gemma2 umt5 vit voxtral xlm-roberta
"""
WITH_THEIR_OWN_ATTENTION = """
big_bird bloom convbert data2vec-vision deberta deberta-v2 fnet fsmt git led longformer mamba
megatron-bert mpnet mpt mvp openai-gpt prophetnet rembert roformer sam_vision_model tapas xlnet
"""
PATTERNS = {
    tiny.STREAMING: (lambda i, j: ((j <= i) & (i - j <= 12)) | (j < 2), True),
    "window(5, 5)": (lambda i, j: abs(i - j) <= 5, False),
}


@pytest.mark.parametrize("kind", SPARSE.split())
def test_a_pattern_gives_what_its_dense_mask_gives(kind):
    config = zoo.config_of(kind)
    dense = zoo.output(zoo.build(config, "eager"))
    for text, (rule, is_one_way) in PATTERNS.items():
        got = zoo.output(zoo.build(config, register("of_the_zoo", text, 8)))
        tiny.assert_close(got, zoo.Reference(rule, is_one_way).output(config))
        assert not torch.allclose(got, dense, atol=1e-4)


@pytest.mark.parametrize("kind", WITH_THEIR_OWN_ATTENTION.split())
def test_a_model_that_would_ignore_a_pattern_is_refused(kind):
    config, name = zoo.config_of(kind), register("of_the_zoo", "window(5, 5)", 8)
    with pytest.raises(ValueError, match=r"Model.* 'of_the_zoo'.*AttentionInterface"):
        zoo.output(zoo.build(config, name))
