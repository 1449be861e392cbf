"""Preference pairs in a run, and in the tools around it."""

import pytest
import torch

from megaloom import Config, pretrain
from megaloom.tools.show_data import show_step, step_samples
from megaloom.tools.verify.trial import make_trial
from megaloom.training.datasets import open_datasets
from megaloom.training.footprint.batches import sample_microbatch
from tests.unit.chat.helpers import write
from tests.unit.chat.test_pairs import ASKED, numbered, pair, pairs_in


@pytest.fixture
def config_for(tmp_path, folder):
    def config_for(records):
        path = write(tmp_path / "pairs.jsonl", records)
        train = {"steps": 5, "global_batch_size": 2, "device": "cpu", "preference": {"loss": "simpo"}}
        return Config.from_dict(
            {
                "run_dir": str(tmp_path / "run"),
                "model": {"provider": "llama", "num_layers": 1, "hidden_size": 32, "num_heads": 4},
                "data": {"preferences": path, "tokenizer": str(folder), "seq_length": 160, "split": 100},
                "train": train | {"micro_batch_size": 1},
            }
        )

    return config_for


def test_show_marks_both_answers(config_for):
    shown = next(show_step(config_for([pair()]), 1, as_json=False))
    assert (
        f"- pair 0, chosen -\n{ASKED}⟦Yes<|im_end|>\n⟧\n- pair 0, rejected -\n{ASKED}⟦No<|im_end|>\n⟧"
        in shown
    )


def test_the_planner_and_verify_get_pairs_without_the_files(config_for, tmp_path):
    config = config_for([pair()])
    real = open_datasets(config).train[0]
    config = config.updated(model={"vocab_size": 500}, data={"preferences": "absent.jsonl"})
    batch = sample_microbatch(config)
    assert batch.keys() == {*real, "cu_seqlens"} and batch["answer_ids"].unique().tolist() == [0, 1]
    assert torch.equal(batch["answer_ids"] >= 0, batch["loss_mask"] > 0)
    assert len(pairs_in(open_datasets(make_trial(config, 1, tmp_path, on_cpu=True).config).train[0])) > 1


@pytest.mark.slow
def test_a_resume_goes_on_exactly_and_names_changed_files(config_for, tmp_path, capsys):
    config = config_for(numbered(7))
    whole, parted = pretrain(config), config.updated(run_dir=tmp_path / "parted")
    pretrain(parted.updated(train={"stop_at_step": 2}))
    resumed = pretrain(parted)
    assert (resumed["loss"], resumed["grad_norm"]) == (whole["loss"], whole["grad_norm"])
    assert [*step_samples(parted, 4)] == [*step_samples(config, 4)]
    assert "no longer" not in capsys.readouterr().err

    swapped = [one | {"chosen": one["rejected"], "rejected": one["chosen"]} for one in numbered(7)]
    pretrain(config_for(swapped).updated(train={"steps": 6}))
    assert "no longer pack into the same samples" in capsys.readouterr().err
