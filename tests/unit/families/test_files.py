"""The makers' files: multi-token blocks, quantised weights, multimodal folders and their configs' own spellings."""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megaloom import Config, UserError, pretrain
from megaloom.core.checkpoint.boxes import whole
from megaloom.data.corpus.mock import MOCK
from megaloom.models.building import parameter_shapes
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.unit.families.support import sections_of
from tests.unit.families.their_models import LENGTH, TOKENS, randomized, their_config, their_model
from tests.unit.huggingface.helpers import (
    assert_same_bits,
    config_from,
    edit_json,
    load_in_transformers,
    megaloom,
    our_logits,
    refusal,
    relative_error,
    saved,
    tensors_in,
    trained_run,
)

LONG = {"data": {"seq_length": LENGTH}}
SHORT = TOKENS[:, :16]


def rewrite(folder, tensors):
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def in_next_layer(name):
    return "model.layers.3." + {"output_norm": "shared_head.norm"}.get(name, name)


def in_qwen(name):
    around = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "output_norm": "norm",
    }
    return "mtp." + around.get(name, f"layers.0.{name}")


def in_nemotron(name):
    return {"output_norm": "mtp.layers.1.final_layernorm"}.get(name, f"mtp.layers.0.{name}")


ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
QWEN_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# A model of transformers that is the block and its output norm, and the names in the published files.
MTP = {
    "deepseek_v3": (ONE_LAYER, in_next_layer),
    "glm4_moe": (ONE_LAYER, in_next_layer),
    "qwen3_next": (QWEN_LAYER | {"mlp_only_layers": []}, in_qwen),
    "qwen3_5": (QWEN_LAYER, in_qwen),
    "nemotron_h with experts": ({"hybrid_override_pattern": "*E"}, in_nemotron),
}


@torch.no_grad()
def with_mtp_block(name, folder):
    """The model's folder with a block added, and that block's loss."""
    (changes, published), model = MTP[name], their_model(name)
    block, width = their_model(name, **changes), model.config.hidden_size
    norm = type(model.model.norm_f if "nemotron" in name else model.model.norm)
    eps = getattr(model.config, "rms_norm_eps", None) or model.config.layer_norm_epsilon
    around = {
        "enorm": norm(width, eps),
        "hnorm": norm(width, eps),
        "eh_proj": torch.nn.Linear(2 * width, width, False),
    }
    randomized(torch.nn.ModuleDict(around))

    tensors = tensors_in(saved(model, folder))
    tensors |= {published(part) + ".weight": module.weight for part, module in around.items()}
    for key, tensor in tensors_in(saved(block, folder.with_name("block"))).items():
        if match := re.search(r"layers\.(\d)\.(.*)", key):
            tensors[published(match[2]).replace("layers.0", f"layers.{match[1]}")] = tensor
        elif re.search(r"\.norm(_f)?\.weight", key):
            tensors[published("output_norm") + ".weight"] = tensor
    if published is in_next_layer:
        tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    rewrite(folder, tensors)

    states, ahead = model.model(SHORT[:, :-1]).last_hidden_state, model.get_input_embeddings()(SHORT[:, 1:])
    mixed = around["eh_proj"](torch.cat([around["enorm"](ahead), around["hnorm"](states)], -1))
    logits = model.lm_head(block.model(inputs_embeds=mixed).last_hidden_state)
    return F.cross_entropy(logits.flatten(0, 1), SHORT.roll(-1, 1)[:, 1:].flatten()).item()


def our_losses(config):
    with joined(config) as (config, state):
        trainer = Trainer(config, state)
        load_initial_weights(trainer)
        batch = {"tokens": SHORT, "labels": SHORT.roll(-1, 1)}
        return trainer.train_step(1, iter([batch])).losses.means()


@pytest.mark.parametrize("name", MTP)
def test_multi_token_blocks_go_in_and_out(name, tmp_path, capsys):
    expected = with_mtp_block(name, folder := tmp_path / "in")
    config = config_from(folder, train={"micro_batch_size": 2}, parallel={"tp": 2})
    assert on_ranks(2, our_losses, config)[0]["mtp"] == pytest.approx(expected, rel=1e-5)

    megaloom(capsys, "export", folder, tmp_path / "out")
    ours, theirs = tensors_in(tmp_path / "out"), tensors_in(folder)
    assert_same_bits(
        ours, {key.replace("model.language_model.", "model."): each for key, each in theirs.items()}
    )


def test_a_run_may_do_without_them(tmp_path):
    with_mtp_block("deepseek_v3", folder := tmp_path / "in")
    ours = our_logits(config_from(folder, model={"mtp_depth": 0}, **LONG), 1, TOKENS)
    assert relative_error(ours, their_model("deepseek_v3")(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
def test_a_runs_router_bias_is_exported_in_fp32(family, tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    model = sections_of(family)["model"] | {"vocab_size": 263, "shared_ffn_size": 12}
    run = trained_run(tmp_path, world_size=2, model=model, parallel={"pp": 2})
    megaloom(capsys, "export", run, tmp_path / "out")
    ours = our_logits(config_from(run, model={"mtp_depth": 0}), 1, SHORT)
    assert relative_error(ours, AutoModelForCausalLM.from_pretrained(tmp_path / "out")(SHORT).logits) < 1e-5

    megaloom(capsys, "export", run, tmp_path / "narrow", "--dtype", "bf16")
    biases = [each for key, each in tensors_in(tmp_path / "narrow").items() if "e_score" in key]
    assert len(biases) >= 2 and all(each.dtype == torch.float32 and each.any() for each in biases)


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "gpt_oss"])
def test_adapters_load_in_peft(name, tmp_path, capsys):
    from peft import PeftModel

    folder = saved(their_model(name), tmp_path / "base")
    config = config_from(folder, model={"lora": {"rank": 2}}, optimizer={"lr": 0.1, "schedule": "constant"})
    config = config.updated(run_dir=tmp_path / "run", train={"steps": 2}, data={"paths": [MOCK]})
    on_ranks(1, pretrain, config)
    megaloom(capsys, "export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    ours = our_logits(config_from(tmp_path / "run"), 1, SHORT)
    base = load_in_transformers(folder)
    assert relative_error(ours, base(SHORT).logits) > 0.01
    assert relative_error(ours, PeftModel.from_pretrained(base, tmp_path / "adapter")(SHORT).logits) < 1e-5


def in_block_fp8(folder, rows, columns):
    """Quantises the folder's projections, and gives them as they then are."""
    stored, exact = tensors_in(folder), tensors_in(folder)
    for name, weight in exact.items():
        if re.search(r"_proj\w*\.weight", name):
            grid = (math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns))
            stored[name + "_scale_inv"] = factors = 0.002 + 0.02 * torch.rand(grid)
            spread = torch.kron(factors, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            exact[name] = stored[name].float() * spread
    rewrite(folder, stored)
    section = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [rows, columns],
    }
    edit_json(folder / "config.json", quantization_config=section)
    return exact


def test_block_fp8_is_read_with_short_last_blocks_and_any_split(tmp_path):
    model = their_model("deepseek_v3")
    exact = in_block_fp8(saved(model, tmp_path / "fp8"), 7, 5)
    rewrite(saved(model, tmp_path / "plain"), exact)
    ours = our_logits(config_from(tmp_path / "fp8", parallel={"tp": 2}), 2, SHORT)
    assert relative_error(ours, load_in_transformers(tmp_path / "plain")(SHORT).logits) < 1e-5


def test_block_fp8_means_what_it_does_to_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    in_block_fp8(saved(their_model("deepseek_v3"), tmp_path), 6, 4)
    stored, source = tensors_in(tmp_path), open_saved_model(str(tmp_path))
    name = "model.layers.0.self_attn.o_proj.weight"
    theirs = Fp8Dequantize(None)._dequantize_one(stored[name], stored[name + "_scale_inv"])
    weights = source.weights(parameter_shapes(source.provider))
    assert torch.equal(weights.read("layers.0.attention.output.weight", whole(theirs.shape)), theirs)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = their_model("gpt_oss", hidden_size=64, intermediate_size=96)
    stored, exact = tensors_in(saved(model, tmp_path / "mx")), tensors_in(tmp_path / "mx")
    for name in (name for name in exact if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(tmp_path / "mx", stored)
    edit_json(
        tmp_path / "mx/config.json",
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []},
    )
    rewrite(saved(model, tmp_path / "plain"), exact)
    # Each rank's 48 inputs end or begin inside a run of 32.
    ours = our_logits(config_from(tmp_path / "mx", parallel={"tp": 2}), 2, SHORT)
    assert relative_error(ours, load_in_transformers(tmp_path / "plain")(SHORT).logits) < 1e-5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "but there is none"),
        (lambda tensors, name: tensors.update({name: tensors[name].T}), "but it has the shape"),
        (lambda tensors, name: tensors.update({name: tensors[name].byte()}), "not as floating point"),
    ],
)
def test_factors_that_do_not_fit_are_refused(damage, message, tmp_path, capsys):
    in_block_fp8(folder := saved(their_model("glm4_moe"), tmp_path / "in"), 7, 5)
    damage(tensors := tensors_in(folder), "model.layers.0.self_attn.o_proj.weight_scale_inv")
    rewrite(folder, tensors)
    assert message in refusal(capsys, "export", folder, tmp_path / "out")


VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration"),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    ],
)
@pytest.mark.parametrize("original", [True, False])
def test_the_text_model_of_a_multimodal_folder(name, kind, original, tmp_path, capsys):
    import transformers

    kind, text = getattr(transformers, kind), their_config(name)
    config = kind.config_class(
        text_config=text.to_dict(),
        vision_config=VISION[name[:7]],
        tie_word_embeddings=text.tie_word_embeddings,
    )
    model = randomized(kind(config))
    expected, folder = model(SHORT).logits, saved(model, tmp_path / "in", save_original_format=original)
    assert relative_error(our_logits(config_from(folder), 1, SHORT), expected) < 1e-5
    megaloom(capsys, "export", folder, tmp_path / "out")
    assert relative_error(load_in_transformers(tmp_path / "out")(SHORT).logits, expected) < 1e-5


def test_gemmas_attention_cap_is_passed_over_as_in_transformers_and_never_exported(tmp_path, capsys):
    model = their_model("gemma3", attn_logit_softcapping=0.5)
    folder = saved(model, tmp_path / "in")
    assert relative_error(our_logits(config_from(folder), 1, SHORT), model(SHORT).logits) < 1e-5
    assert open_saved_model(str(folder)).unknown_keys == ["attn_logit_softcapping"]
    run = trained_run(tmp_path, model={"provider": "gemma3", "attention_soft_cap": 5})
    assert "attention_soft_cap=5" in refusal(capsys, "export", run, tmp_path / "out")


# Only a config's own spellings. What they leave out has transformers' default.
_DEEPSEEK = {
    "auto_map": {"AutoModel": "modeling.Model"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "ep_size": 1,
}
_DEEPSEEK |= {"moe_layer_freq": 1, "seq_aux": True, "aux_loss_alpha": 0.001, "num_nextn_predict_layers": 0}
_OLD_YARN = {"type": "yarn", "factor": 32, "beta_fast": 1, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
_QWEN = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
}
_QWEN |= {"mtp_use_dedicated_embeddings": False}
_QWEN |= {"rope_parameters": {"rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
_NEMOTRON = {"auto_map": {}, "expand": 2, "chunk_size": 128, "time_step_floor": 1e-4, "rope_theta": 10000}
_NEMOTRON |= {
    "partial_rotary_factor": 1.0,
    "norm_eps": 1e-5,
    "sliding_window": None,
    "rescale_prenorm_residual": True,
}
SPELLINGS = {
    "DeepSeek-V3": {"model_type": "deepseek_v3", **_DEEPSEEK},
    "Kimi K2": {
        "model_type": "kimi_k2",
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": _OLD_YARN,
        **_DEEPSEEK,
    },
    "Moonlight": {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2, **_DEEPSEEK},
    "GLM-4.5": {
        "model_type": "glm4_moe",
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    "Gemma 3 1B": {"model_type": "gemma3_text", "sliding_window_pattern": 6, "rope_local_base_freq": 10000}
    | {"cache_implementation": "hybrid", "attn_logit_softcapping": None, "rope_scaling": None},
    "Gemma 3 4B": {"model_type": "gemma3", "mm_tokens_per_image": 256, "eos_token_id": [1, 106]}
    | {"text_config": {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "swiglu_limit": 7.0,
    },
    "Qwen3-Next": {"model_type": "qwen3_next", "full_attention_interval": 4, "use_sliding_window": False},
    "Qwen3.5": {"model_type": "qwen3_5", "image_token_id": 248056, "text_config": _QWEN},
    "Qwen3.5 MoE": {"model_type": "qwen3_5_moe", "text_config": _QWEN},
    "Nemotron-H": {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-", "attention_head_dim": 128}
    | {"time_step_limit": [0.0, math.inf], "time_step_rank": 512, **_NEMOTRON},
    "Nemotron 3": {
        "model_type": "nemotron_h",
        "layers_block_type": ["mamba", "moe", "attention"],
        "moe_latent_size": 1024,
    }
    | {"time_step_limit": [0.0, 1e308], "mtp_layers_block_type": ["attention", "moe"], **_NEMOTRON},
}


def shape_from(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return Config.from_dict({"model": {"config_from": str(folder), **fields}}).model


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_config_alone_gives_as_many_parameters_as_in_transformers(name, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    ours = parameter_shapes(shape_from(tmp_path, SPELLINGS[name]))
    theirs = SPELLINGS[name] | {"model_type": SPELLINGS[name]["model_type"].replace("kimi_k2", "deepseek_v3")}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**theirs).get_text_config())
    assert sum(map(math.prod, ours.values())) == model.num_parameters()


def test_other_keys_change_that_shape(tmp_path):
    model = shape_from(
        tmp_path, SPELLINGS["Qwen3.5"], num_layers=9, ffn_size=64, rope_scaling={"type": "yarn", "factor": 4}
    )
    assert (model.full_attention_layers, model.ffn_size, model.hidden_size) == ([3, 7], 64, 4096)
    assert model.rope_scaling.original_max_positions == 32768
    assert shape_from(tmp_path, SPELLINGS["Nemotron-H"], num_layers=4).layer_pattern == "M-M*"
    with pytest.raises(UserError, match=r"Give model\.full_attention_layers for all 64"):
        shape_from(tmp_path, SPELLINGS["Qwen3.5"], num_layers=64)
    assert (
        shape_from(tmp_path, SPELLINGS["Qwen3.5"], num_layers=64, full_attention_layers=[63]).num_layers == 64
    )
    with pytest.raises(UserError, match="config_from has no effect"):
        shape_from(tmp_path, SPELLINGS["gpt-oss"], init_from=str(tmp_path))


def test_a_run_from_a_config_starts_from_the_seed_and_outlives_it(tmp_path, capsys):
    their_config("gpt_oss").save_pretrained(tmp_path / "shape")
    flags = [
        "--data.paths",
        MOCK,
        "--data.seq_length",
        8,
        "--train.global_batch_size",
        2,
        "--run_dir",
        tmp_path / "run",
    ]
    megaloom(capsys, "train", "--model.config_from", tmp_path / "shape", "--train.steps", 1, *flags)
    (tmp_path / "shape/config.json").unlink()
    assert "Resuming after step 1" in megaloom(
        capsys, "train", tmp_path / "run/config.yaml", "--train.steps", 2
    )
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(math.log(263), abs=0.1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("DeepSeek-V3", {"scoring_func": "softmax"}, "scoring_func"),
        ("DeepSeek-V3", {"index_topk": 2048}, "index_topk"),
        ("DeepSeek-V3", {"n_group": 7}, "expert_groups=7"),
        ("DeepSeek-V3", {"num_key_value_heads": 8}, "num_kv_heads"),
        ("DeepSeek-V3", {"first_k_dense_replace": "3"}, "must be a whole number"),
        ("DeepSeek-V3", {"num_hidden_layers": 10**12}, "The limit is"),
        ("Gemma 3 1B", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "for each of 36 layers"),
        ("Qwen3-Next", {"attn_output_gate": False}, "attn_output_gate"),
        ("Nemotron-H", {"hybrid_override_pattern": "MG"}, "layer_pattern"),
        ("Nemotron-H", {"residual_in_fp32": True}, "residual_in_fp32"),
    ],
)
def test_a_variant_that_we_lack_is_refused(name, change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parameter_shapes(shape_from(tmp_path, SPELLINGS[name] | change))
