import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.gated_attention import GatedProvider
from megaloom import Config, UserError
from megaloom.core.checkpoint import boxes
from megaloom.models import LlamaProvider
from megaloom.models.building import parameter_shapes
from megaloom.models.huggingface import Tensors
from megaloom.models.huggingface.weights import HuggingFaceWeights
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import (
    LLAMA3_ROPE,
    VOCAB,
    config_from,
    edit_json,
    our_logits,
    relative_error,
)

TOKENS = torch.randint(VOCAB, (2, 40), generator=torch.Generator().manual_seed(1))
INDEX = "model.safetensors.index.json"


def read_all(folder):
    saved = open_saved_model(str(folder))
    weights = saved.weights(parameter_shapes(saved.provider))
    return {name: weights.read(name, boxes.whole(shape)) for name, shape in weights.shapes.items()}


def assert_reads_like(folder, clean):
    assert open_saved_model(str(folder)).provider == open_saved_model(str(clean)).provider
    torch.testing.assert_close(read_all(folder), read_all(clean), rtol=0, atol=0)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "world_size", "parallel"),
    [
        ("llama", 1, {}),
        ("llama", 4, {"tp": 4, "sequence_parallel": True}),
        ("tied llama", 4, {"tp": 2, "pp": 2}),
        ("gpt2", 4, {"tp": 2, "bucket_size": 999}),
        ("untied gpt2", 2, {"pp": 2, "vpp": 2}),
    ],
)
def test_an_imported_model_gives_the_logits_of_transformers(models, name, world_size, parallel):
    model, folder = models[name]
    ours = our_logits(config_from(folder, parallel=parallel), world_size, TOKENS)
    assert relative_error(ours, model(TOKENS).logits) < 1e-5


def count_elements_read(config):
    counted, read = [], HuggingFaceWeights._read_theirs
    HuggingFaceWeights._read_theirs = lambda *args: counted.append((part := read(*args)).numel()) or part
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        load_initial_weights(trainer)
        trainer.optimizer.await_parameters()
    return sum(counted)


def test_each_rank_reads_only_its_share(models):
    model, folder = models["llama"]
    counts = on_ranks(4, count_elements_read, config_from(folder, parallel={"tp": 2}))
    gains = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 1)
    assert sum(counts) == model.num_parameters() + gains  # Both tensor-parallel ranks hold the gains.
    assert max(counts) < 0.35 * model.num_parameters()


def test_the_model_supplies_provider_shape_and_tokenizer_but_no_dropout(models):
    folder = models["gpt2"][1]
    config = with_model_sizes(config_from(folder, model={"vocab_size": None, "hidden_size": "24"}))
    model = config.model_dump()["model"]
    assert (model["provider"], model["num_layers"], model["vocab_size"]) == ("gpt", 3, VOCAB)
    assert (model["max_positions"], model["attention_dropout"]) == (40, 0)
    assert config.data.tokenizer == str(folder)
    assert config_from(folder, model={"dropout": 0.2}).model.hidden_dropout == 0.2


def test_init_from_also_works_on_a_provider_object(models):
    folder = models["llama"][1]
    config = with_model_sizes(Config(model=LlamaProvider(init_from=folder)))
    assert config.model == with_model_sizes(config_from(folder)).model


def test_a_resolved_config_loads_again_once_the_model_is_gone(copy_of, tmp_path):
    folder = copy_of("tied llama")
    config = with_model_sizes(config_from(folder, data={"tokenizer": "bytes"}))
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    folder.rename(tmp_path / "elsewhere")
    assert with_model_sizes(Config.load(tmp_path / "config.yaml")).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("llama", {"num_layers": "2"}, "model.num_layers=2 contradicts .* num_layers=3"),
        ("llama", {"tie_embeddings": "true"}, "model.tie_embeddings=True contradicts"),
        ("llama", {"provider": "gpt"}, "provider gpt contradicts .* llama"),
        ("gpt2", {"num_heads": 2}, "model.num_heads=2 contradicts"),
        ("gpt2", {"max_positions": 64}, "model.max_positions=64 contradicts"),
        ("gpt2", {"num_layers": "many"}, "model.num_layers=many: it should be a valid integer"),
    ],
)
def test_a_field_that_contradicts_the_weights_is_refused(models, name, field, message):
    with pytest.raises(UserError, match=message):
        config_from(models[name][1], model=field)


def start(config):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        load_initial_weights(trainer)
        return {name: parameter.detach().clone() for name, parameter in trainer.model.parameters.items()}


def test_a_contradiction_in_a_resolved_config_is_refused_on_loading(models):
    config = with_model_sizes(config_from(models["gpt2"][1]))
    with pytest.raises(UserError, match=r"model\.num_heads=2 contradicts"):
        on_ranks(1, start, config.updated(model={"num_heads": 2, "num_kv_heads": 2, "head_size": 12}))


def test_the_rotary_context_may_be_stretched(models):
    changes = {"max_positions": 4096, "rope_scaling": {"factor": 32}}
    model = config_from(models["llama"][1], model=changes).model
    assert (model.max_positions, model.rope_theta) == (4096, 500)
    assert (model.rope_scaling.factor, model.rope_scaling.original_max_positions) == (32, 32)
    plain = config_from(models["llama"][1], model={"rope_scaling": None, "max_positions": None}).model
    assert (plain.rope_scaling, plain.max_positions) == (None, 256)


def test_a_subclass_starts_from_the_weights_and_its_own_parameters_are_new(models):
    folder = models["llama"][1]
    config = Config.from_dict(config_from(folder).model_dump(exclude_unset=True), GatedProvider())
    [loaded] = on_ranks(1, start, config)
    assert loaded["temperature"] == 1
    for name, tensor in read_all(folder).items():
        assert torch.equal(loaded[name][: len(tensor)], tensor)  # The vocabulary is padded.


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 2}}, 'rope_type="longrope"'),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.rope_type="dynamic"'),
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"beta_fast": 3}}, "beta_fast=3"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "of type llama3 lacks"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("llama", {"attention_bias": True}, "attention_bias=true together with mlp_bias=false"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act="mish"'),
        ("llama", {"rms_norm_eps": float("nan")}, "norm_eps=nan"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("llama", {"model_type": "mambo"}, "model_type='mambo'"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ("llama", {"num_hidden_layers": 4}, "lacks model.layers.3.input_layernorm.weight"),
        ("llama", {"num_hidden_layers": 2}, "holds 'model.layers.2."),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has the shape (20, 24)"),
        ("llama", {"tie_word_embeddings": True}, "their values differ"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=false"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=true"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=true"),
        ("gpt2", {"n_layer": -1}, "num_layers=-1"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(copy_of, name, change, message):
    folder = copy_of(name)
    edit_json(folder / "config.json", **change)
    with pytest.raises(UserError, match=re.escape(message)):
        read_all(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_in_the_older_spelling_from_any_editor_reads_the_same(models, copy_of, encoding):
    folder = copy_of("llama")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    config |= {"sliding_window": None, "_name_or_path": "x", "torch_dtype": "float32", "pretraining_tp": 2}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    assert_reads_like(folder, models["llama"][1])


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"].clone()},
        lambda tensors: {name.replace("transformer.wte", "lm_head"): t for name, t in tensors.items()},
    ],
    ids=["saved without a head", "with a causal mask", "tied matrix twice", "tied matrix as the head"],
)
def test_weights_read_the_same_however_they_were_saved(models, copy_of, change):
    folder = copy_of("gpt2")
    edit_tensors(folder, change)
    assert_reads_like(folder, models["gpt2"][1])


def test_a_model_whose_tied_embedding_has_another_name_is_told_so(models):
    saved = open_saved_model(str(models["gpt2"][1]))
    shapes = {name.replace("embedding", "words"): s for name, s in parameter_shapes(saved.provider).items()}
    with pytest.raises(UserError, match=r"holds 'transformer\.wte\.weight'"):
        saved.weights(shapes)


def test_quantised_weights_are_refused(copy_of):
    folder = copy_of("gpt2")
    edit_tensors(folder, lambda tensors: {name: tensor.to(torch.int8) for name, tensor in tensors.items()})
    with pytest.raises(UserError, match="stored as I8"):
        read_all(folder)


def test_a_cut_off_or_missing_shard_is_named(copy_of):
    folder = copy_of("llama")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is not a whole safetensors file"):
        read_all(folder)
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks '{shard.name}'"):
        read_all(folder)


def test_pickled_weights_are_not_read(copy_of):
    folder = copy_of("gpt2")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights"):
        read_all(folder)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_no_path_leads_out_of_the_folder(copy_of, tmp_path, way):
    folder = copy_of("llama")
    shard = next(folder.glob("*.safetensors"))
    outside = shard.rename(tmp_path / shard.name)
    if way == "link":
        shard.symlink_to(outside)
    else:
        name = f"../{shard.name}" if way == "relative" else str(outside)
        (folder / INDEX).write_text((folder / INDEX).read_text().replace(shard.name, name))
    with pytest.raises(UserError, match=r"its( own)? folder"):
        read_all(folder)


def test_a_link_among_the_tokenizers_files_is_not_followed(copy_of, tmp_path):
    folder = copy_of("gpt2")
    (tmp_path / "private").write_text("not part of the model")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "private")
    with pytest.raises(UserError, match="leads out of its folder"):
        with_model_sizes(config_from(folder))


def test_a_snapshot_in_the_hubs_cache_is_read_through_its_links(models, copy_of, tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    for blob in copy_of("gpt2").rename(repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_reads_like(snapshot, models["gpt2"][1])


def test_a_row_of_the_table_can_stack_and_fuse_experts():
    row = Tensors("layers.{layer}.experts.up", *(f"h.{{layer}}.e.{{expert}}.{w}" for w in ("w1", "w3")))
    ours = torch.arange(12 * 6 * 5).view(12, 6, 5)
    pieces = {piece.theirs: piece for piece in row.pieces("layers.10.experts.up.weight", ours.shape, None)}
    assert len(pieces) == 24
    piece = pieces["h.10.e.11.w3.weight"]
    theirs = piece.to_theirs(ours[piece.box])
    assert piece.shape == (3, 5) and torch.equal(theirs, ours[11, 3:])
    box = (slice(11, 12), slice(4, 6), slice(1, 3))
    assert torch.equal(piece.read(box, theirs.__getitem__), ours[box])
