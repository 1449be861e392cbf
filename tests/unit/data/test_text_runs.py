"""Raw text, phases and workers in whole runs and commands."""

import pytest
import torch

from megaloom import Config, pretrain
from megaloom.cli import main
from megaloom.core.errors import UserError
from megaloom.data import DataConfig, DataRequest, Datasets
from megaloom.models.families.gpt import GPTProvider
from megaloom.tools.report.page import render
from megaloom.tools.report.runs import read_runs
from megaloom.tools.show_data import step_samples
from megaloom.training.job import joined
from megaloom.training.monitor.loggers import _headline
from megaloom.training.run.inputs import check_same_sources
from tests.support.commands import read_metrics
from tests.support.ranks import on_ranks
from tests.unit.data.helpers import numbered, save
from tests.unit.data.raw_text import as_large, documents, write, write_files  # noqa: F401
from tests.unit.data.test_workers import Resumable

MODEL = {"num_layers": 1, "hidden_size": 8, "num_heads": 2, "vocab_size": 700}


@pytest.fixture
def settings(tmp_path):
    return {
        "run_dir": str(tmp_path / "run"),
        "model": MODEL,
        "data": {
            "paths": [save(tmp_path / "code", numbered([20] * 20, 300))],
            "texts": [write_files(tmp_path / "web", files=2)[0] + "/*.jsonl"],
            "phases": [{"until_step": 2, "weights": [0, 1]}, {"until_step": 4, "weights": [1, 1]}],
            "weights": [1, 0],
            "tokenizer": "bytes",
            "seq_length": 16,
            "split": "80,10,10",
        },
        "train": {"steps": 6, "global_batch_size": 4, "micro_batch_size": 2, "precision": "fp32"},
    }


def recording(trained):
    class Recording(GPTProvider):
        def data_step(self, iterator, device):
            batch = super().data_step(iterator, device)
            trained.extend(batch["tokens"].tolist() if torch.is_grad_enabled() else [])
            return batch

    return Recording()


@pytest.mark.usefixtures("as_large")
def test_phases_keep_their_steps_and_each_source_is_accounted_for(tmp_path, settings, capsys):
    config = Config.from_dict(settings, recording(trained := [])).updated(train={"eval_interval": 6})
    pretrain(config.updated(train={"stop_at_step": 3}), loggers=[])
    pretrain(config.updated(train={"global_batch_size": 8}, data={"workers": 1}), loggers=[])
    rows = read_metrics(config.run_dir)
    assert [row["tokens_from/web"] // 16 for row in rows] == [4, 8, 10, 14, 14, 14]
    assert [row["tokens_from/code"] // 16 for row in rows] == [0, 0, 2, 6, 14, 22]
    assert sum(max(row) <= 256 for row in trained) == 14
    assert rows[-1]["epochs_of/code"] == 22 * 16 / 320
    shown = [record for step in range(1, 7) for record in step_samples(config, step)]
    assert [record["tokens"] for record in shown] == trained
    assert shown[0]["source"] == settings["data"]["texts"][0]

    [run] = read_runs([config.run_dir])
    figures = [rows[-1][f"{key}/web"] for key in ("tokens_from", "epochs_of", "valid_loss_on")]
    assert run.sources[1] == ("web", *figures)
    page = render([run])
    assert f"<td>{figures[2]:.4f}</td>" in page and "Epochs of each source" in page

    write(tmp_path / "web" / "02.jsonl", documents(9))
    with pytest.raises(UserError, match="no longer the corpus that step 2 read"):
        next(step_samples(config, 2))
    capsys.readouterr()
    pretrain(config.updated(train={"steps": 7}), loggers=[])
    assert "web/*.jsonl has changed since step 6. It counts as another source" in capsys.readouterr().err


def test_a_phase_in_tokens_ends_with_the_step_that_reaches_them(settings):
    settings["data"]["phases"] = [{"until_tokens": "1e2", "weights": [0, 1]}]
    settings["train"]["batch_ramp"] = [{"batch_size": 2, "until_steps": 2}]
    config = Config.from_dict(settings)
    # Steps 1 to 3 reach 32, 64 and 128 tokens.
    assert [{one["source"][-4:] for one in step_samples(config, step)} for step in (3, 4)] == [
        {"sonl"},
        {"code"},
    ]


def test_the_megatron_order_counts_its_sources_too(tmp_path):
    paths = [save(tmp_path / name, numbered([9] * 9, first)) for name, first in (("a", 1), ("b", 500))]
    config = DataConfig(paths=paths, weights=[3, 1], order="megatron", seq_length=4, split="100")
    train = DataRequest(config, 1, 1000, 5000, 0, 0).build().train
    assert train.progress_after(4400) == [("a", 3300 * 4, 81), ("b", 1100 * 4, 81)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": [1]}, "data.weights has 1 and data.paths with data.texts has 2"),
        ({"phases": [{"weights": [0, 0]}]}, r"data.phases\[0\].weights=.* at least one above 0"),
        ({"phases": [{"weights": [1, 1]}] * 2}, "must end later"),
        ({"phases": [{"weights": [1, 1]}], "weights": [1, 2]}, "would never hold"),
        ({"phases": [{"until_step": 1, "until_tokens": 9, "weights": [1, 1]}]}, "Keep one"),
        ({"order": "megatron"}, "has no data.texts"),
        ({"texts": [], "text_key": "body"}, "only for data.texts"),
        ({"texts": "s3://me:secret@bucket/a.jsonl"}, "^data.texts has credentials in its URL"),
    ],
    ids=range(8),
)
def test_keys_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        Config.from_dict({"data": {"paths": "a", "texts": "b.jsonl", **fields}})


def test_the_log_says_when_a_step_waited_for_data(settings, monkeypatch):
    """Only the loader's clock is replaced: it moves 9 seconds at each look."""
    clock = iter(range(0, 10**6, 9))
    monkeypatch.setattr("megaloom.data.loader.time", type("Clock", (), {"perf_counter": clock.__next__}))
    config = Config.from_dict(settings).updated(train={"steps": 2})
    pretrain(config, loggers=[])
    first, second = (row | {"mfu": 0, "step_time": 20} for row in read_metrics(config.run_dir))
    assert "waited" not in _headline(first) and "waited 18.00 s a step for data" in _headline(second)


def test_a_run_keeps_an_iterable_sets_state_in_its_checkpoint_and_history(settings):
    class Tokens(Resumable):
        def __iter__(self):
            for number in super().__iter__():
                ids = torch.full((16,), number)
                yield {"tokens": ids, "labels": ids, "loss_mask": torch.ones(16)}

    sets = []

    class Own(GPTProvider):
        def build_datasets(self, request):
            sets.append(Tokens())
            return Datasets(sets[-1])

    config = Config.from_dict(settings | {"data": {"seq_length": 16}}, Own())
    for steps in (2, 3):
        pretrain(config.updated(train={"steps": steps}), loggers=[])
    assert [record["tokens"][0] for record in step_samples(config, 3)] == [14, 15, 21, 22]
    assert [one.made[0] for one in sets] == [1, 14, 14]


def compare_sources(config):
    with joined(config) as (_, state):
        check_same_sources({"blend": "same"}, state.host)
        try:
            check_same_sources({"blend": str(state.host.rank)}, state.host)
        except UserError as error:
            return str(error)


@pytest.mark.slow
def test_ranks_that_find_other_files_are_refused(settings):
    assert all(
        "Ranks 0 and 1 found" in one for one in on_ranks(2, compare_sources, Config.from_dict(settings))
    )


@pytest.mark.slow
def test_a_run_on_a_large_source_resumes_under_another_layout_and_the_tools_take_it(
    tmp_path, settings, capsys
):
    write_files(tmp_path / "large", "jsonl", files=8, each=2500)
    settings["data"] |= {"texts": [str(tmp_path / "large")], "workers": 2}
    settings["train"] |= {"precision": "fp64", "eval_interval": 6, "eval_batches": 2, "micro_batch_size": 1}
    config = Config.from_dict(settings)
    expected = pretrain(config.updated(run_dir=tmp_path / "unbroken", data={"workers": 0}))
    on_ranks(2, pretrain, config.updated(train={"stop_at_step": 3}))
    found = pretrain(config)
    for key in ("loss", "valid_loss_on/large", "tokens_from/large"):
        assert found[key] == pytest.approx(expected[key], rel=1e-10)

    (path := tmp_path / "run.yaml").write_text(config.to_yaml())
    capsys.readouterr()
    assert main(["eval", str(path)]) == 0
    assert f"{found['valid_loss']:.4f}"[:-1] in capsys.readouterr().out
    valid = write(tmp_path / "valid.jsonl", documents(20))
    only_valid = (
        f"--data.paths [] --data.texts [] --data.phases [] --data.weights null --data.valid_paths {valid}"
    )
    assert main(["eval", str(path), *only_valid.split(), "--data.split", "100"]) == 0
    assert main(["verify", str(path)]) == 0
    assert main(["plan", str(path), "--gpus", "2", "--hardware", "h100", "--train.precision", "bf16"]) == 0
