"""--save, --load and their kin, and the config keys behind them."""

import shutil

import pytest
import torch

from megaloom import pretrain
from megaloom.cli import main
from megaloom.core.checkpoint import open_checkpoint, store
from megaloom.core.errors import UserError
from megaloom.tools.megatron import translate
from tests.support.commands import read_metrics, write_corpus
from tests.support.ranks import on_ranks
from tests.unit.megatron.helpers import config_of, translated

LLAMA = "--swiglu --ffn-hidden-size 24 --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"


def quietly(config):
    return pretrain(config, loggers=[])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    write_corpus(folder / "corpus")
    return folder


@pytest.fixture(scope="module")
def train(folder):
    def train(flags, ranks=1):
        flags = f"{LLAMA} --log-interval 1 --eval-iters 0 --global-batch-size 4 --save-interval 3 {flags}"
        config = config_of(flags, data=f"--data-path {folder}/corpus", world_size=ranks)
        on_ranks(ranks, quietly, config)
        return {row["step"]: row["loss"] for row in read_metrics(config.run_dir)}

    return train


@pytest.fixture(scope="module")
def whole(folder, train):
    """The losses of an unbroken run of six steps, saved in folder/whole after three and six."""
    return train(f"--save {folder}/whole")


def steps_in(folder):
    return sorted(store.saved_steps(folder))


def adam_steps(run_dir):
    return open_checkpoint(run_dir).section("optimizer_scalars/step").read("embedding.weight").item()


def test_the_same_load_and_save_go_on_where_the_last_job_ended(train, whole, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path}/. --exit-interval 2"
    assert "starts from random weights" in translated(flags).notices
    assert [max(train(flags)) for _ in range(2)] == [2, 4]
    assert train(flags) == whole
    assert steps_in(tmp_path / "checkpoints") == [2, 3, 4, 6]


def test_another_load_is_read_by_every_job_and_left_alone(train, whole, folder, tmp_path):
    flags = f"--load {folder}/whole --ckpt-step 3 --save {tmp_path}"
    for _ in range(2):
        assert train(flags) == {step: whole[step] for step in (4, 5, 6)}
    assert steps_in(tmp_path / "checkpoints/rolled_back_1") == [3, 6]
    assert steps_in(folder / "whole/checkpoints") == [3, 6]


def test_without_load_a_job_starts_anew_and_loses_no_checkpoint(train, whole, folder, tmp_path):
    shutil.copytree(folder / "whole", tmp_path / "run")
    assert train(f"--save {tmp_path}/run --train-iters 1") == {1: whole[1]}
    assert steps_in(tmp_path / "run/checkpoints/rolled_back_1") == [3, 6]

    shutil.rmtree(tmp_path / "run/checkpoints/step_00000001")
    with pytest.raises(UserError, match="only checkpoints that were set aside"):
        config_of(f"--load {tmp_path}/run --save {tmp_path}/other")


def test_no_load_optim_keeps_the_weights_the_step_and_the_data(train, whole, folder, tmp_path):
    losses = train(f"--load {folder}/whole --ckpt-step 3 --save {tmp_path} --no-load-optim")
    assert losses[4] == whole[4] and losses[5] != whole[5]
    assert (adam_steps(tmp_path), adam_steps(folder / "whole")) == (3, 6)


def test_no_load_optim_allows_another_optimizer_and_layout(train, whole, folder, tmp_path):
    flags = f"--load {folder}/whole --save {tmp_path} --train-iters 7 --optimizer sgd --no-load-optim --bf16"
    assert list(train(f"{flags} --use-distributed-optimizer", ranks=2)) == [7]
    loaded, saved = (
        open_checkpoint(run / "checkpoints/step_00000006") for run in (tmp_path, folder / "whole")
    )
    assert torch.equal(loaded.weights.read("embedding.weight"), saved.weights.read("embedding.weight"))


def test_finetune_and_a_pretrained_export_start_from_the_weights_alone(train, whole, folder, tmp_path):
    tuned = train(f"--load {folder}/whole --finetune --save {tmp_path}/tuned")
    assert tuned[1] < whole[1] - 0.02 and adam_steps(tmp_path / "tuned") == 6

    assert main(["export", f"{folder}/whole", f"{tmp_path}/hf", "--dtype", "fp32"]) == 0
    flags = (
        f"--pretrained-checkpoint {tmp_path}/hf --load {tmp_path}/run --save {tmp_path}/run --exit-interval 3"
    )
    train(flags)
    shutil.rmtree(tmp_path / "hf")  # The second job has a checkpoint of its own.
    assert train(flags) == tuned


def test_use_checkpoint_args_supplies_the_shape(whole, folder):
    flags = f"--load {folder}/whole --seq-length 16 --micro-batch-size 1 --lr 0 --train-iters 9 --mock-data"
    flags = [*flags.split(), "--tokenizer-type", "NullTokenizer", "--vocab-size", "61"]
    model = translate("gpt", [*flags, "--use-checkpoint-args"], 1).config.model
    assert model.model_dump(mode="json").items() <= open_checkpoint(folder / "whole").config["model"].items()
    with pytest.raises(UserError, match="needs --num-layers, --hidden-size"):
        translate("gpt", flags, 1)
    with pytest.raises(UserError, match="are for llama, which this script does not train"):
        config_of(f"--load {folder}/whole --finetune", script="bert")


def test_without_save_the_metrics_go_to_a_folder_of_the_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    config = config_of("--save-interval 2")
    assert (str(config.run_dir), config.checkpoint.save, config.checkpoint.resume) == (
        "runs/unsaved_7",
        False,
        False,
    )
    with pytest.raises(UserError, match=r"checkpoint.interval has no effect"):
        config.updated(checkpoint={"interval": 2})


def test_without_save_a_loaded_run_writes_no_checkpoint(train, whole, folder, tmp_path):
    assert train(f"--load {folder}/whole --ckpt-step 3 --run_dir {tmp_path}")[6] == whole[6]
    assert steps_in(tmp_path / "checkpoints") == []


def test_a_missing_checkpoint_can_be_an_error(tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        config_of(f"--load {tmp_path} --exit-on-missing-checkpoint")
