"""Models of transformers in and out of files."""

import json
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaloom import Config, UserError, prepare_model, pretrain
from megaloom.core.checkpoint import boxes, open_checkpoint
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.models.auto.deferred import Deferred
from megaloom.models.huggingface import stored
from megaloom.testing import check_layout
from megaloom.tools.export import export, export_adapter
from megaloom.tools.verify import verify
from megaloom.training.saved_models import open_saved_model, open_source
from tests.support.commands import in_turn, write_config, write_corpus
from tests.support.predictor import Predictor
from tests.support.ranks import on_ranks
from tests.unit.auto.support import config_of, save

IDS = torch.arange(3, 15)[None]
TRANSFORMERS = type(config_of("llama").model)


def run_config(folder, name="run", **model):
    data = {"paths": [str(write_corpus(folder / "corpus"))], "seq_length": 16}
    train = {"steps": 4, "global_batch_size": 4, "micro_batch_size": 1, "precision": "fp32"}
    sections = {
        "data": data,
        "train": train,
        "optimizer": {"lr": 0.01, "eps": 1e-3},
        "run_dir": str(folder / name),
    }
    return Config.from_dict({"model": {"init_from": str(folder / "source"), **model}, **sections})


def logits_of(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **options
    )
    assert not any(info.values())
    return model(IDS).logits[0].detach()


def last_logits(saved):
    return (
        Predictor(saved, torch.device("cpu"), torch.float32).next_logits(IDS[0].tolist(), KVCache()).float()
    )


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss", "granite"])
def test_in_and_out_again_gives_the_same_files(kind, tmp_path):
    model = save(tmp_path / "source", kind)
    (tmp_path / "source/LICENSE").write_text("Theirs")
    saved = open_saved_model(str(tmp_path / "source"), TRANSFORMERS)
    torch.testing.assert_close(last_logits(saved), model(IDS).logits[0, -1], atol=1e-5, rtol=1e-5)
    export(saved, tmp_path / "out")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "source"))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    assert logits_of(tmp_path / "out").equal(logits_of(tmp_path / "source"))
    assert (tmp_path / "out/LICENSE").read_text() == "Theirs"


def test_keys_from_yaml_and_flags_get_their_types_and_survive_the_runs_config(tmp_path):
    save(tmp_path, "granite", id2label={0: "1"})
    (path := tmp_path / "run.yaml").write_text(
        f"model: {{config_from: {tmp_path}, config: {{rms_norm_eps: 1e-3, tie_word_embeddings: False}}}}"
    )
    config = Config.load(path, ["--model.config.num_hidden_layers", "2"])
    own = config.model.skeleton.text_config
    assert (own.rms_norm_eps, own.tie_word_embeddings, config.model.num_layers) == (1e-3, False, 2)
    path.write_text(config.to_yaml())
    (tmp_path / "config.json").unlink()
    assert Config.load(path).model.config == config.model.config and own.id2label == {0: "1"}


@pytest.mark.parametrize("keys", [{"rope_theta": 10}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}])
def test_old_spellings_do_not_undo_the_rotary_keys_of_a_folder(keys, tmp_path):
    save(tmp_path / "source", "olmo2")
    with pytest.raises(UserError, match="clashes with the model's rope_parameters"):
        run_config(tmp_path, config=keys)
    model = run_config(tmp_path, config={"rope_parameters": {"rope_theta": 10}}).model
    assert model.skeleton.text_config.rope_parameters["rope_theta"] == 10


def test_a_run_may_drop_layers_and_untie_the_head(tmp_path):
    source = save(tmp_path / "source", "granite")
    saved = open_source(
        run_config(tmp_path, config={"num_hidden_layers": 2, "tie_word_embeddings": False}).model
    )
    weights = saved.weights({})
    assert weights.read("lm_head.weight", boxes.whole((61, 32))).equal(source.lm_head.weight)
    assert saved.unused and all(name.startswith("model.layers.2.") for name in saved.unused)


def test_generation_follows_frequencies_that_change_with_the_length(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    model = save(
        tmp_path,
        "olmo2",
        rope_parameters=rope | {"original_max_position_embeddings": 32},
        max_position_embeddings=64,
    )
    predictor, cache = (
        Predictor(open_saved_model(str(tmp_path)), torch.device("cpu"), torch.float32),
        KVCache(),
    )
    found = [predictor.next_logits(list(range(length)), cache) for length in (32, 33)][-1]
    torch.testing.assert_close(
        found.float(), model(torch.arange(33)[None]).logits[0, -1], atol=1e-4, rtol=1e-4
    )


def test_a_slice_of_stacked_experts_reads_no_more_of_the_files(tmp_path):
    model = save(tmp_path, "mixtral")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    box, real = (slice(1, 3), slice(40, 60), slice(0, 16)), stored._InFile.read
    with mock.patch.object(stored._InFile, "read", autospec=True, side_effect=real) as read:
        weights = open_saved_model(str(tmp_path), TRANSFORMERS).weights({})
        assert weights.read(name, box).equal(model.get_parameter(name)[box])
    assert sum(boxes.volume(call.args[1]) for call in read.call_args_list) == boxes.volume(box)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.stack([x, x * 2], 1).transpose(0, 2).contiguous(),
        lambda x: torch.cat(x.chunk(3, -1)[::-1], 0),
        lambda x: torch.cat(x.split([1, 3])[::-1]).chunk(4)[2].squeeze(0)[None].expand(3, 6),
        lambda x: x.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    ],
)
def test_a_deferred_tensor_gives_the_boxes_of_the_real_one(convert):
    values = torch.arange(24.0).view(4, 6)
    deferred, expected = convert(Deferred(values.shape, values.dtype, values.__getitem__)), convert(values)
    for box in (boxes.whole(expected.shape), tuple(slice(1, size) for size in expected.shape)):
        assert deferred.read(box).equal(expected[box])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has the shape \(3,\)"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(61, 32)}), "their values differ"),
    ],
)
def test_files_that_do_not_fit_are_refused(change, message, tmp_path):
    save(tmp_path, "granite")
    change(tensors := load_file(tmp_path / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        open_saved_model(str(tmp_path)).weights({})


@pytest.mark.slow
def test_a_run_is_chosen_by_itself_resumes_under_another_layout_and_exports(tmp_path, capfd):
    source = save(tmp_path / "source", "granite")
    frozen = {"freeze": ["model.layers.0", "*.norm.weight"]}
    whole, broken = (run_config(tmp_path, name, **frozen) for name in ("whole", "broken"))
    first = broken.updated(train={"stop_at_step": 2}, parallel={"tp": 2})
    on_ranks(
        2,
        in_turn,
        whole.updated(parallel={"data_parallel": "zero3"}),
        first,
        broken.updated(parallel={"pp": 2}),
    )
    for name in ("whole", "broken"):
        export(open_saved_model(str(tmp_path / name)), tmp_path / f"{name}-out")
    trained = logits_of(tmp_path / "whole-out")
    torch.testing.assert_close(logits_of(tmp_path / "broken-out"), trained, atol=1e-4, rtol=1e-4)
    assert (trained - source(IDS).logits[0]).abs().max() > 0.01

    tensors, checkpoint = (
        load_file(tmp_path / "whole-out/model.safetensors"),
        open_checkpoint(tmp_path / "broken"),
    )
    kept = {name for name, each in tensors.items() if each.equal(source.get_parameter(name))}
    assert kept == {name for name in tensors if name.startswith(("model.layers.0.", "model.norm"))}
    moments = next(section for section in checkpoint.index.tensors if section.endswith("exp_avg"))
    assert checkpoint.section(moments).shapes.keys() == tensors.keys() - kept

    changed = broken.updated(model={"config": {"rms_norm_eps": 0.1}}, train={"steps": 5})
    with pytest.raises(UserError, match=r"model.config.rms_norm_eps=0.1, but"):
        on_ranks(1, pretrain, changed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "olmo2"])
def test_adapters_merge_and_load_in_peft(kind, tmp_path):
    source = save(tmp_path / "source", kind)
    on_ranks(2, pretrain, run_config(tmp_path, provider="transformers", lora={"rank": 2}))
    saved = open_saved_model(str(tmp_path / "run"))
    export(saved, tmp_path / "merged")
    export_adapter(saved, tmp_path / "adapter")
    before, merged = source(IDS).logits[0].detach(), logits_of(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(source, tmp_path / "adapter")(IDS).logits[0]
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(last_logits(saved), merged[-1], atol=1e-4, rtol=1e-4)
    assert (merged - before).abs().max() > 0.01


@pytest.mark.slow
def test_new_tokens_get_rows(tmp_path):
    save(tmp_path / "source", "olmo2")
    on_ranks(1, pretrain, run_config(tmp_path, vocab_size=70))
    export(open_saved_model(str(tmp_path / "run")), tmp_path / "out")
    assert logits_of(tmp_path / "out").shape == (12, 70)


CODE = """
import os
from transformers import Olmo2Config, Olmo2ForCausalLM

open(os.environ["RAN"], "w").close()

class OwnConfig(Olmo2Config):
    model_type = "own"

class Own(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_folders_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    save(source := tmp_path / "source", "olmo2")
    (source / "own.py").write_text(CODE)
    keys = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | keys))
    with pytest.raises(UserError, match=r"model.trust_remote_code=true"):
        run_config(tmp_path)
    assert not (tmp_path / "ran").exists()

    on_ranks(2, pretrain, run_config(tmp_path, trust_remote_code=True).updated(parallel={"pp": 2}))
    with pytest.raises(UserError, match="--trust-remote-code"):
        open_saved_model(str(tmp_path / "run"))
    export(open_saved_model(str(tmp_path / "run"), trusts_code=True), tmp_path / "out")
    assert logits_of(tmp_path / "out", trust_remote_code=True).isfinite().all()


@pytest.mark.slow
def test_verify_takes_a_model_at_its_real_size():
    check_layout(
        config_of({"model_type": "olmo2", "num_hidden_layers": 4}, parallel={"tp": 2, "pp": 2}),
        tolerance=1e-3,
    )


@pytest.mark.slow
def test_verify_says_that_it_compared_in_fp32():
    verdict = verify(config_of({"model_type": "olmo2", "num_hidden_layers": 2}), 1, vary_microbatch=False)
    assert verdict.passed and verdict.numbers == "in fp32"


def own_loop(folder, strategy):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model, optimizer = prepare_model(
        model, torch.optim.SGD(model.parameters(), 0.1), strategy, weights=folder
    )
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    return model.full_state_dict()


@pytest.mark.parametrize("strategy", ["zero3", pytest.param("zero1", marks=pytest.mark.slow)])
def test_prepare_model_fills_a_module_on_the_meta_device(strategy, tmp_path):
    plain = save(tmp_path, "mixtral", tie_word_embeddings=True)
    plain(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(dict(on_ranks(2, own_loop, tmp_path, strategy)[0]), dict(plain.state_dict()))


def small_module():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))


def frozen_from(path):
    with torch.device("meta"):
        module = small_module()
    return prepare_model(module, weights=path)[0](torch.ones(2, 3))


@pytest.mark.slow
def test_prepare_model_reads_any_module_from_a_file(tmp_path):
    (plain := small_module())(torch.randn(8, 3))
    save_file(plain.state_dict(), tmp_path / "weights.safetensors")
    [output] = on_ranks(1, frozen_from, tmp_path / "weights.safetensors")
    assert output.equal(plain.eval()(torch.ones(2, 3)))


@pytest.mark.slow
def test_a_family_of_ours_freezes_and_thaws(tmp_path):
    config = Config.load(write_config(tmp_path, model={"freeze": ["embedding", "layers.[0-2]"]}))
    thawed = config.updated(model={"freeze": []}, train={"steps": 5}, checkpoint={"keep": 2})
    on_ranks(1, in_turn, config, thawed)
    moments = []
    for path in sorted((tmp_path / "run/checkpoints").glob("step*")):
        checkpoint = open_checkpoint(path)
        section = next(section for section in checkpoint.index.tensors if section.endswith("exp_avg"))
        moments.append({".".join(name.split(".")[:2]) for name in checkpoint.section(section).shapes})
    assert moments[1] - moments[0] == {"embedding.weight", "layers.0", "layers.1", "layers.2"}
    for patterns, message in ((["layer.0"], "matches no parameter"), (["*"], "nothing to train")):
        with pytest.raises(UserError, match=message):
            on_ranks(1, pretrain, config.updated(model={"freeze": patterns}, run_dir=tmp_path / "other"))
