"""`megaloom average`, against means that are worked out here."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from megaloom import Config, UserError, pretrain
from megaloom.cli import main
from megaloom.core.checkpoint import Checkpoint, from_sources, open_checkpoint
from megaloom.core.checkpoint.from_sources import write_checkpoint
from megaloom.core.checkpoint.mean import Mean
from megaloom.data import load_tokenizer
from megaloom.tools.evaluate import evaluate_saved, with_weights
from tests.support.commands import in_turn, write_config
from tests.support.proxy import proxy  # noqa: F401
from tests.support.ranks import on_ranks
from tests.unit.auto.support import keys_of
from tests.unit.families.support import FAMILIES
from tests.unit.huggingface.helpers import megaloom, refusal, tensors_in

NORM = "final_norm.weight"


def config_in(folder, model=(), **sections):
    folder.mkdir(exist_ok=True)
    defaults = {
        "model": {"num_layers": 2, "vocab_size": 263, **dict(model)},
        "data": {"tokenizer": "bytes"},
        "train": {"steps": 3, "precision": "bf16", "global_batch_size": 4, "eval_batches": 1},
        "optimizer": {"lr": 0.05, "schedule": "constant"},
        "checkpoint": {"interval": 1},
    }
    return Config.load(write_config(folder, **defaults | sections))


def steps_of(config):
    return sorted((config.run_dir / "checkpoints").glob("step_*"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run that changes its layout after step 1, and LoRA on top of it. Both have routers with a bias."""
    folder, model = tmp_path_factory.mktemp("average"), {"provider": "glm4_moe", "dense_layers": [0]}
    model |= FAMILIES["glm4_moe"]
    plain = config_in(folder / "plain", model)
    lora = {"init_from": str(plain.run_dir), "lora": {"rank": 2}, "router_bias_rate": 0}
    first = plain.updated(parallel={"tp": 2, "sequence_parallel": True}, train={"stop_at_step": 1})
    on_ranks(2, in_turn, first, plain)
    adapted = config_in(folder / "lora", model | lora)
    on_ranks(1, pretrain, adapted)
    return plain, adapted


@pytest.fixture
def steps(runs):
    return steps_of(runs[0])


class Tensors:
    def __init__(self, tensors):
        self._tensors, self.shapes = tensors, {name: tuple(each.shape) for name, each in tensors.items()}

    def read(self, name, box):
        return self._tensors[name][box]


def whole(path, section="weights"):
    stored = Checkpoint(path).section(section)
    return {name: stored.read(name) for name in stored.shapes}


def variant(path, folder, model=(), tokenizer=(), **changes):
    """A copy of a checkpoint with other model keys, tokenizer files or tensors."""
    old = Checkpoint(path)
    sections = {name: whole(path, name) for name in ("weights", "buffers")}
    sections = {name: Tensors(sections.get(name, {}) | changes.get(name, {})) for name in sections | changes}
    files = (
        {} if tokenizer is None else {each.name: each.read_bytes() for each in (path / "tokenizer").iterdir()}
    )
    folder.mkdir()
    write_checkpoint(
        folder,
        sections,
        step=old.step,
        config=old.config | {"model": old.config["model"] | dict(model)},
        extras=old.extras,
        attachments={f"tokenizer/{name}": text for name, text in (files | dict(tokenizer or ())).items()},
    )
    return folder


def assert_mean(found, parts, shares):
    assert found and found.keys() == parts[0].keys()
    for name, tensor in found.items():
        expected = sum(share * part[name].double() for part, share in zip(parts, shares, strict=True))
        assert tensor.dtype == torch.float32
        torch.testing.assert_close(tensor.double(), expected, rtol=2**-23, atol=1e-12, msg=name)


def test_a_weighted_mean_of_masters_and_biases_from_two_layouts(runs, steps, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(from_sources, "_ELEMENTS_IN_A_PIECE", 700)
    monkeypatch.setattr(from_sources, "_FILE_BYTES", 50_000)
    out = tmp_path / "mean"
    said = megaloom(capsys, "average", *steps[:2], runs[0].run_dir, "--output", out, "--weights", 1, 2, 5)
    assert f"0.625 of {steps[2]}" in said and "divided by their sum, 8" in said
    for section in ("weights", "buffers"):
        assert_mean(whole(out, section), [whole(step, section) for step in steps], [1 / 8, 2 / 8, 5 / 8])
    assert set(Checkpoint(out).index.tensors) == {"weights", "buffers"}
    files = [load_file(path) for path in out.glob("rank_*")]
    assert len(files) > 1 and max(each.numel() for file in files for each in file.values()) <= 24 * 32
    for path in (steps[2] / "tokenizer").iterdir():
        assert (out / "tokenizer" / path.name).read_bytes() == path.read_bytes()


def test_adapters_are_merged_first(runs, tmp_path, capsys):
    first, _, last = steps_of(runs[1])
    assert "merged first" in megaloom(capsys, "average", first, last, "--output", tmp_path / "mean")
    for path in (first, last, tmp_path / "mean"):
        megaloom(capsys, "export", path, tmp_path / "out" / path.name, "--dtype", "fp32")
    *parts, found = (tensors_in(tmp_path / "out" / name) for name in (first.name, last.name, "mean"))
    assert_mean(found, parts, [0.5, 0.5])
    assert whole(tmp_path / "mean")[NORM].equal(whole(first)[NORM].float())


def use(config, new, mean, last):
    losses = [evaluate_saved(with_weights(config, str(path))) for path in (mean, last)]
    for load_optimizer in (True, False):
        resumed = {"resume_from": str(mean), "load_optimizer": load_optimizer}
        with pytest.raises(UserError, match=r"name it in model\.init_from"):
            pretrain(config.updated(run_dir=new.run_dir, checkpoint=resumed))
    pretrain(new)
    return [{key: value for key, value in each.items() if key != "weights"} for each in losses]


def test_what_takes_saved_weights_takes_an_average_but_a_resume_does_not(runs, steps, tmp_path, capsys):
    mean = tmp_path / "mean"
    megaloom(capsys, "average", *steps[1:], "--output", mean, "--weights", 1, 0)
    texts = [
        megaloom(capsys, "generate", path, "--prompt", "a", "--max-new-tokens", 3)
        for path in (mean, steps[1])
    ]
    assert texts[0] == texts[1]
    data = runs[0].data.model_dump(include={"paths", "seq_length"})
    train = {"steps": 1, "global_batch_size": 2, "device": "cpu"}
    new = Config.from_dict(
        {"run_dir": tmp_path / "new", "model": {"init_from": mean}, "data": data, "train": train}
    )
    ours, theirs = on_ranks(1, use, runs[0], new, mean, steps[1])[0]
    assert ours == theirs
    assert load_tokenizer(open_checkpoint(new.run_dir).tokenizer_folder).encode("a") == [97]


@pytest.fixture
def refused(tmp_path, capsys):
    def refused(*words):
        line = refusal(capsys, "average", *words, "--output", tmp_path / "out" / "mean")
        assert not list((tmp_path / "out").glob("*"))
        return line

    return refused


@pytest.mark.parametrize(
    ("weights", "message"),
    [("1", "has 1 for 2"), ("1 -1", "has -1"), ("nan 1", "has nan"), ("1 inf", "has inf"), ("0 0", "all 0")],
)
def test_bad_weights(steps, refused, weights, message):
    assert message in refused(*steps[:2], "--weights", *weights.split())


def test_inputs_that_are_too_few_the_same_or_no_checkpoints(runs, steps, refused, tmp_path):
    assert "at least two" in refused(runs[0].run_dir)
    assert "same checkpoint, of step 3" in refused(steps[2], steps[0], runs[0].run_dir)
    assert "same checkpoint" in refused(steps[0], shutil.copytree(steps[0], tmp_path / "copy"))
    assert "runs/typo does not exist" in refused(steps[0], "runs/typo")
    (tmp_path / "config.json").write_text("{}")
    assert "is not a run or a checkpoint" in refused(steps[0], tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"rope_theta": 5.0}}, "model.rope_theta=5.0"),
        ({"model": {"hidden_size": 64}}, "model.hidden_size=64"),
        ({"model": {"provider": "mine.py:Mine"}}, "not run unasked"),
        ({"model": {"trust_remote_code": True}}, "not run unasked"),
        ({"weights": {"more": torch.ones(1)}}, "disagree about the parameters more"),
        ({"buffers": {"more": torch.ones(1)}}, "disagree about the tensors more"),
        ({"buffers/0.1.0": {"more": torch.ones(1)}}, "no one buffer to average"),
    ],
)
def test_another_model_is_refused_by_name(steps, refused, tmp_path, changes, message):
    assert message in refused(variant(steps[0], tmp_path / "other", **changes), steps[1])


def test_a_provider_of_ones_own_must_be_named_for_the_inputs_and_the_output(steps, refused, tmp_path, capsys):
    code = "from megaloom.models.families.registry import BUILT_IN\nclass Mine(BUILT_IN['glm4_moe']): pass"
    (tmp_path / "mine.py").write_text(code)
    own = f"{tmp_path}/mine.py:Mine"
    inputs = [
        variant(step, tmp_path / f"own{n}", {"provider": f"{n}/mine.py:Mine"}) for n, step in enumerate(steps)
    ]
    assert "model.provider=glm4_moe" in refused(steps[0], inputs[1], "--provider", own)
    megaloom(capsys, "average", *inputs, "--output", tmp_path / "mean", "--provider", own)
    assert "not run unasked" in refusal(capsys, "export", tmp_path / "mean", tmp_path / "exported")


def test_tokenizers_must_give_the_same_ids(steps, refused, tmp_path):
    rules = json.loads((steps[0] / "tokenizer/tokenizer.json").read_text())
    vocab = rules["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    other = variant(steps[0], tmp_path / "other", tokenizer={"tokenizer.json": json.dumps(rules).encode()})
    assert "different tokenizers" in refused(other, steps[1])


def test_what_has_no_mean_is_the_last_ones_with_a_warning(steps, tmp_path, capsys):
    def buffers(count):
        return {
            "count": torch.tensor(count),
            "mask": torch.tensor([-torch.inf, count]),
            "none": torch.ones(0, 2),
        }

    first = variant(steps[0], tmp_path / "first", {"dropout": 0.3}, buffers=buffers(1))
    last = variant(steps[1], tmp_path / "last", {"max_positions": 99}, tokenizer=None, buffers=buffers(4))
    assert main(["average", str(first), str(last), "--output", str(tmp_path / "mean")]) == 0
    warnings, found = capsys.readouterr().err, whole(tmp_path / "mean", "buffers")
    assert "integers in count differ" in warnings and f"no tokenizer in {last}" in warnings
    assert (found["count"].item(), found["mask"].tolist(), found["none"].shape) == (
        4,
        [-torch.inf, 2.5],
        (0, 2),
    )
    assert Checkpoint(tmp_path / "mean").tokenizer_folder is not None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_checkpoint_that_has_diverged_is_named(steps, refused, tmp_path, value):
    bad = variant(
        steps[0], tmp_path / "bad", weights={NORM: torch.ones(32).index_fill(0, torch.tensor(5), value)}
    )
    for inputs in ((bad, steps[1]), (steps[1], bad)):
        assert f"{NORM} in {bad} has values that are not finite" in refused(*inputs)


def test_a_damaged_checkpoint_is_named(steps, refused, tmp_path):
    path = variant(steps[0], tmp_path / "damaged") / "rank_00000.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert f"{path} fails its checksum" in refused(path.parent, steps[1])


def test_nothing_is_overwritten_and_no_run_is_given_a_checkpoint(runs, steps, capsys):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in runs[0].run_dir.rglob("*")}

    before = files()
    for output, message in {
        steps[0]: "is an input",
        steps[0] / "tokenizer/mean": "is an input",
        runs[0].run_dir: "exists",
        runs[0].run_dir / "metrics.jsonl": "exists",
        steps[0].with_name("step_9"): "could take it for one",
    }.items():
        assert message in refusal(capsys, "average", *steps[:2], "--output", output)
    assert files() == before


def test_an_interrupted_write_leaves_nothing(steps, tmp_path, monkeypatch):
    def read(self, name, box):
        if list(tmp_path.glob("*/rank_*")):
            assert not (tmp_path / "mean").exists() and not list(tmp_path.glob("*/index.json"))
            signal.raise_signal(signal.SIGTERM)
        return real(self, name, box)

    real = Mean.read
    monkeypatch.setattr(Mean, "read", read)
    assert main(["average", *map(str, steps), "--output", str(tmp_path / "mean")]) == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_from_and_to_an_object_store(steps, proxy, tmp_path, capsys):  # noqa: F811
    stored = f"{proxy.bucket}/first"
    megaloom(capsys, "average", *steps[:2], "--output", stored)
    assert "exists" in refusal(capsys, "average", *steps[1:], "--output", stored)
    megaloom(capsys, "average", stored, steps[2], "--output", tmp_path / "mean", "--weights", 2, 1)
    parts = [whole(open_checkpoint(stored).path), whole(steps[2])]
    assert_mean(whole(tmp_path / "mean"), parts, [2 / 3, 1 / 3])
    megaloom(capsys, "generate", stored, "--prompt", "a", "--max-new-tokens", 1)


@pytest.mark.slow
def test_a_model_that_transformers_builds(refused, tmp_path, capsys):
    model = {"provider": "transformers", "config": keys_of("mixtral", vocab_size=263), "lora": {"rank": 2}}
    sections = config_in(tmp_path).model_dump(mode="json", exclude_unset=True)
    on_ranks(1, pretrain, config := Config.from_dict(sections | {"model": model}))
    first, _, last = steps_of(config)
    other = variant(first, tmp_path / "other", {"config": model["config"] | {"rms_norm_eps": 0.5}})
    assert "model.config.rms_norm_eps=0.5" in refused(other, last)
    megaloom(capsys, "average", first, last, "--output", tmp_path / "mean")
    for path in (first, last, tmp_path / "mean"):
        megaloom(capsys, "export", path, tmp_path / "hf" / path.name, "--dtype", "fp32")
    *parts, found = (tensors_in(tmp_path / "hf" / name) for name in (first.name, last.name, "mean"))
    assert_mean(found, parts, [0.5, 0.5])
