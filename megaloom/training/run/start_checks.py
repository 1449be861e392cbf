"""Refuses settings of the loop that don't fit this job, or the step at which it starts."""

import importlib.util
from collections.abc import Iterator

from megaloom.core.errors import UserError
from megaloom.data.iterables import is_iterable
from megaloom.training.config.lengths import step_ranges
from megaloom.training.config.schema import Config
from megaloom.training.datasets import open_datasets
from megaloom.training.run.resume import Start


def check_outputs(config: Config, world_size: int) -> None:
    """Once the run has begun, their failures are only warned of."""
    train = config.train
    if train.wandb is not None and importlib.util.find_spec("wandb") is None:
        raise UserError("train.wandb needs the wandb package. Run: pip install wandb")
    if train.profile is None:
        return
    if max(train.profile.ranks) >= world_size:
        raise UserError(
            f"train.profile.ranks={train.profile.ranks}, but the job's last rank is {world_size - 1}. Name lower ones."
        )
    if any(steps.start > train.steps for steps in step_ranges(train.profile.steps)):
        raise UserError(
            f"train.profile.steps={train.profile.steps}, but the run ends at step {train.steps}. Name earlier ones."
        )


def check_can_read_again(config: Config, dataset: object) -> None:
    """A rollback builds the training set anew, as a new job would. One that knows how far it has come must be new."""
    has_position = isinstance(dataset, Iterator) or hasattr(dataset, "load_state_dict")
    is_at_risk = config.train.rollback is not None and is_iterable(dataset) and has_position
    if is_at_risk and open_datasets(config).train is dataset:
        raise UserError(
            "train.rollback must read the training data again, but build_datasets() gives the same "
            f"{type(dataset).__name__} each time, which has moved on by then. Make a new one in each call."
        )


def check_start(config: Config, start: Start, dp: int) -> None:
    train = config.train
    train.check_batches(dp, start.step + 1)
    for key in ("initial_loss_scale", "loss_scale_window"):
        if train.precision != "fp16" and getattr(train, key) != type(train).model_fields[key].default:
            raise UserError(f"train.{key} has no effect with train.precision={train.precision}. Remove it.")
    if any(train.steps in steps for steps in step_ranges(train.skip_data)):
        raise UserError(
            f"train.skip_data={train.skip_data} has the run's last step, {train.steps}. Shorten the run instead."
        )
    if start.step and start.checkpoint is not None:
        told = start.checkpoint.config.get("train", {}).get("skip_data")
        _check_skips(config, start.step, [*step_ranges(told), *(each.skipped for each in start.rollbacks)])
        _check_counts(config, start, start.checkpoint.config.get("data", {}).get("seq_length"))


def _check_skips(config: Config, done: int, skipped_before: list[range]) -> None:
    wanted, skipped = (
        {step for steps in ranges for step in range(steps.start, min(steps.stop, done + 1))}
        for ranges in (step_ranges(config.train.skip_data), skipped_before)
    )
    if trained := wanted - skipped:
        raise UserError(
            f"train.skip_data={config.train.skip_data}, but the run resumes after step {done} and has trained on "
            f"step {min(trained)}. Roll back to before it with checkpoint.resume_from."
        )


def _check_counts(config: Config, start: Start, seq_length: int | None) -> None:
    """Samples and tokens are counted from the config, so a schedule would jump if that denied the past."""
    sections = [("train", config.train), ("optimizer", config.optimizer)]
    sections += [("train.batch_ramp", stage) for stage in config.train.batch_ramp]
    sections += [("data.phases", phase) for phase in config.data.phases]
    given = [f"{name}.{key}" for name, section in sections for key, value in section if value]
    in_tokens = [key for key in given if key.endswith("tokens")]
    if in_tokens and seq_length not in (None, config.data.seq_length):
        raise UserError(
            f"data.seq_length={config.data.seq_length}, but the run had {seq_length}, and {in_tokens[0]} is "
            "counted by it. Give that length in samples or steps."
        )
    counted = in_tokens + [key for key in given if key.endswith("samples")]
    planned = config.train.batches.samples_after(start.step)
    if counted and start.data_position is not None and (read := start.data_position["samples"]) != planned:
        raise UserError(
            f"The run has read {read} samples in {start.step} steps, but these batch sizes would have read "
            f"{planned}, and {counted[0]} is counted by them. To change the batch size, keep the old one as a "
            f"stage of train.batch_ramp that ends at step {start.step}, after {read} samples."
        )
