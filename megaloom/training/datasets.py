"""Asks the provider for a run's data sets."""

from contextlib import suppress

from megaloom.core.checkpoint import Checkpoint, store
from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint
from megaloom.core.paths import place_of
from megaloom.data.config import chat_key
from megaloom.data.datasets import DataRequest, Datasets
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.tokenizer import or_with_own_tokenizer


def open_datasets(config: Config) -> Datasets:
    return or_with_own_tokenizer(_open, config)


def _open(config: Config) -> Datasets:
    if config.model.vocab_size is None:
        config = with_model_sizes(config)
    if chat_key(config.data) and config.data.fit_to_template is None and not _began_fitted(config):
        config = config.updated(data={"fit_to_template": False})
    assert config.model.vocab_size is not None
    train = config.train
    per_evaluation = (train.eval_samples or 0) if train.eval_interval else 0
    request = DataRequest(
        config=config.data,
        seed=config.seed,
        vocab_size=config.model.vocab_size,
        train_samples=train.total_samples,
        valid_samples=(train.steps // (train.eval_interval or 1) + 1) * per_evaluation,
        test_samples=per_evaluation,
        objective=config.model.objective(),
        special_tokens=config.model.special_tokens(),
        processor=config.model._processor() if chat_key(config.data) else None,
        batch_size=train.global_batch_size,
        samples_after=train.batches.samples_after,
    )
    datasets = config.model.build_datasets(request)
    if not isinstance(datasets, Datasets):
        raise UserError(
            f"build_datasets() returned a {type(datasets).__name__}. Return megaloom.data.Datasets(train=...)."
        )
    if train.eval_interval and not (datasets.valid or train.eval_tasks):
        raise UserError(
            f"train.eval_interval={train.eval_interval}, but there is no validation data. Give it a larger "
            "share in data.split, or set data.valid_paths."
        )
    return datasets


def _began_fitted(config: Config) -> bool:
    """False for a run that has read conversations unfitted, since it must go on with the same samples."""
    folder = RunFolder.to_read(config.run_dir, config.checkpoint.dir).checkpoints
    wanted = config.checkpoint.resume_from
    saved = store.saved_steps(folder)
    paths = list(saved.values()) if config.checkpoint.resume else []
    if isinstance(wanted, int) and wanted in (steps := store.set_aside_steps(folder) | saved):
        paths = [steps[wanted], *paths]
    elif not isinstance(wanted, int | None) and place_of(wanted).is_dir():
        paths = [*store.candidates(place_of(wanted)), *paths]
    for path in paths:
        with suppress(DamagedCheckpoint):
            position = Checkpoint(path).extras.get("data", {})
            return position.get("fitted", "packings" not in position)
    return True
