"""Qwen, Mistral, BERT and T5, in from transformers' own files and out again."""

import pytest
import torch

from megaloom.core.errors import UserError
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.training.saved_models import open_saved_model
from tests.support.predictor import Predictor
from tests.unit.huggingface.helpers import (
    VOCAB,
    _randomized,
    assert_same_bits,
    config_from,
    edit_json,
    hub_folder,
    megaloom,
    our_logits,
    refusal,
    relative_error,
    saved,
    tensors_in,
)

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "decoder_sparse_step": 2}
MODELS = {
    "Qwen2ForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER | {"head_dim": 6, "tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": DECODER | EXPERTS,
    "MistralForCausalLM": DECODER | {"sliding_window": 5},
    "BertForPreTraining": SIZES | {"type_vocab_size": 3},
    "BertForMaskedLM": SIZES | {"hidden_act": "relu"},
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_kv": 6,
        "d_ff": 24,
        "num_layers": 2,
        "num_decoder_layers": 3,
    },
}
TOKENS = torch.randint(VOCAB, (2, 16), generator=torch.Generator().manual_seed(1))


def tiny(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    return _randomized(kind(kind.config_class(vocab_size=VOCAB, **MODELS[name] | changes)))


@torch.no_grad()
def their_logits(model, tokens):
    return model(tokens, **({"decoder_input_ids": tokens[:, 4:]} if model.config.model_type == "t5" else {}))[
        0
    ]


def logits_error(model, source, tokens, **parallel):
    is_t5 = model.config.model_type == "t5"
    targets = {"decoder_tokens": tokens[:, 4:], "labels": tokens[:, 4:]} if is_t5 else {}
    fields = {"is_swapped": torch.zeros(len(tokens)), **targets}
    ours = our_logits(config_from(source, parallel=parallel), parallel.get("tp", 1), tokens, fields)
    return relative_error(ours, their_logits(model, tokens))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_goes_in_and_out_again(name, tmp_path, capsys):
    model = tiny(name)
    folder = saved(model, tmp_path / "in")
    assert logits_error(model, folder, TOKENS) < 1e-5

    megaloom(capsys, "export", folder, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(folder))
    again, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert torch.equal(their_logits(again, TOKENS), their_logits(model, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        pytest.param("google/flan-t5-small", "T5ForConditionalGeneration", marks=pytest.mark.slow),
    ],
)
def test_a_published_model_gives_the_logits_of_transformers(name, kind):
    import transformers

    hub_folder(name)
    text = "The river rose all night, and by morning the old stone bridge was the only way into town. " * 7
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert logits_error(getattr(transformers, kind).from_pretrained(name), name, tokens, tp=2) < 1e-4


def test_generation_keeps_to_the_window(tmp_path):
    model, cache, tokens = tiny("MistralForCausalLM"), KVCache(), TOKENS[0].tolist()
    predictor = Predictor(open_saved_model(str(saved(model, tmp_path))), torch.device("cpu"), torch.float32)
    ours = torch.stack([predictor.next_logits(tokens[:length], cache) for length in range(8, 17)])
    assert predictor.uses_cache and relative_error(ours, their_logits(model, TOKENS)[0, 7:]) < 1e-5


def test_an_encoder_does_not_generate(tmp_path, capsys):
    folder = saved(tiny("BertForMaskedLM"), tmp_path)
    assert "no decoder-only model" in refusal(capsys, "generate", folder, "--prompt", "A")


def test_a_sentence_head_can_be_added_to_a_model_without_one(tmp_path):
    model = tiny("BertForMaskedLM")
    config = config_from(saved(model, tmp_path), model={"sentence_head": True})
    ours = our_logits(config, 1, TOKENS, {"is_swapped": torch.zeros(2)})
    assert relative_error(ours, their_logits(model, TOKENS)) < 1e-5


def test_lora_does_not_freeze_a_new_head(tmp_path):
    config = config_from(saved(tiny("BertForMaskedLM"), tmp_path), model={"sentence_head": True, "lora": {}})
    with pytest.raises(UserError, match=r"lacks pooler.*model\.lora would freeze"):
        our_logits(config, 1, TOKENS, {"is_swapped": torch.zeros(2)})


def test_a_null_window_is_not_ignored(tmp_path):
    with pytest.raises(UserError, match=r"model\.sliding_window=None contradicts"):
        config_from(saved(tiny("MistralForCausalLM"), tmp_path), model={"sliding_window": None})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Qwen3ForCausalLM", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("Qwen3ForCausalLM", {"attention_bias": True}),
        ("BertForMaskedLM", {"position_embedding_type": "relative_key"}),
        ("BertForMaskedLM", {"is_decoder": True}),
        ("T5ForConditionalGeneration", {"dense_act_fn": "silu"}),
    ],
)
def test_a_variant_that_we_lack_is_refused(name, change, tmp_path):
    tiny(name).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UserError, match=f"does not implement {next(iter(change))}="):
        open_saved_model(str(tmp_path))
