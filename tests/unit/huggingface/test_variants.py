"""Other ways in which transformers holds a model of our families, and a vocabulary that grows."""

import dataclasses
import inspect
import re
from importlib import import_module

import pytest
import torch

from megaloom import UserError
from megaloom.models import GPTProvider
from megaloom.models.families.registry import BUILT_IN
from megaloom.models.huggingface import idle_keys
from megaloom.models.huggingface.names import matches
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.saved_models import open_saved_model
from tests.unit.huggingface.helpers import (
    VOCAB,
    config_from,
    edit_json,
    megaloom,
    our_logits,
    relative_error,
    saved,
    tiny_llama,
    trained_run,
)
from tests.unit.huggingface.test_families import TOKENS, their_logits, tiny
from tests.unit.huggingface.test_import import edit_tensors

T5 = "T5ForConditionalGeneration"


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "made_with", "keys", "change"),
    [
        ("Qwen3MoeForCausalLM", {}, {}, "fused"),
        (T5, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, {}, None),
        (T5, {"feed_forward_proj": "gated-silu"}, {}, renamed("shared", "encoder.embed_tokens")),
        (
            "Qwen2ForCausalLM",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3},
            {},
            None,
        ),
        ("Qwen2ForCausalLM", {"hidden_act": "gelu_pytorch_tanh"}, {"trained_by": "someone"}, None),
        ("MistralForCausalLM", {}, {"layer_types": ["sliding_attention"] * 3, "attention_bias": False}, None),
        ("BertForMaskedLM", {}, {}, renamed("predictions.bias", "predictions.decoder.bias")),
    ],
)
def test_what_transformers_loads_we_load(tmp_path, capsys, name, made_with, keys, change):
    model, folder = tiny(name, **made_with), tmp_path / "in"
    model.save_pretrained(folder, save_original_format=change != "fused")
    edit_json(folder / "config.json", **keys)
    if callable(change):
        edit_tensors(folder, change)
    megaloom(capsys, "export", folder, tmp_path / "out")
    assert torch.equal(
        their_logits(type(model).from_pretrained(tmp_path / "out"), TOKENS), their_logits(model, TOKENS)
    )


def test_an_unknown_key_of_a_later_transformers_is_refused(copy_of):
    edit_json((folder := copy_of("llama")) / "config.json", new_switch=True, transformers_version="6.0.0")
    with pytest.raises(UserError, match="new_switch=true"):
        open_saved_model(str(folder))


@pytest.mark.parametrize("provider", BUILT_IN.values())
def test_no_key_that_a_model_of_transformers_reads_passes_as_unknown(provider):
    family = provider.huggingface
    module = family.model_type.removesuffix("_text")
    source = inspect.getsource(import_module(f"transformers.models.{module}.modeling_{module}"))
    read = set(re.findall(r"config\.(\w+)\b(?!\()", source)) | set(
        re.findall(r"attr\((?:self\.)?config, \"(\w+)", source)
    )
    # Only the token classifier reads the first two, and the third only lifts a check.
    unread = dict.fromkeys(read - {"classifier_dropout", "hidden_dropout", "embedding_size"})
    unread |= {key: 1 for key in ("num_hidden_layers", "decoder_sparse_step") if key in read}
    for row in family.keys:
        row.read(unread)
    known = (*idle_keys.BOOKKEEPING, *family.ignored_keys, *family.fixed_keys)
    model = {"model_type": family.model_type}
    assert not [
        key for key in unread if not matches(key, known) and idle_keys.is_unknown_to_transformers(key, model)
    ]


def test_a_familys_fixed_keys_are_written():
    family = dataclasses.replace(GPTProvider.huggingface, fixed_keys={"scale_attn_weights": False})
    assert family.write_config(GPTProvider())["scale_attn_weights"] is False


@pytest.mark.parametrize(("make", "tp"), [(tiny_llama, 2), (lambda: tiny("BertForMaskedLM"), 1)])
def test_new_tokens_start_as_the_mean_of_the_old(tmp_path, make, tp):
    model = make()
    config = config_from(saved(model, tmp_path), model={"vocab_size": 2 * VOCAB + 9}, parallel={"tp": tp})
    ours, theirs = our_logits(config, tp, TOKENS), their_logits(model, TOKENS)
    new = theirs.mean(-1, keepdim=True).expand(-1, -1, VOCAB + 9)
    assert relative_error(ours, torch.cat([theirs, new], -1)) < 1e-5


def test_growth_that_cannot_work_is_refused(models, tmp_path):
    folder = models["llama"][1]
    with pytest.raises(UserError, match="vocab_size=262 contradicts"):
        config_from(folder, model={"vocab_size": VOCAB - 1})
    with pytest.raises(UserError, match="would freeze their rows"):
        config_from(folder, model={"vocab_size": VOCAB + 1, "lora": {"rank": 2}})
    with pytest.raises(UserError, match=r"set model\.vocab_size=257 to add the rows"):
        with_model_sizes(config_from(saved(tiny_llama(vocab_size=250, eos_token_id=0), tmp_path / "small")))
    run = trained_run(tmp_path, model={"provider": "bert", "num_layers": 1, "vocab_size": 64})
    with pytest.raises(UserError, match=r"would move \[CLS\]"):
        config_from(run, model={"vocab_size": 70})
