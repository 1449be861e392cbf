"""Loss, perplexity and benchmarks of saved weights, under any layout."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from megaloom.core.checkpoint.foreign import is_megatron
from megaloom.core.checkpoint.store import saved_steps
from megaloom.core.errors import UserError
from megaloom.core.paths import place_of
from megaloom.data.corpus.mock import MOCK
from megaloom.data.texts.source import is_text
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.training import launch
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.model import read_model_section
from megaloom.training.config.schema import Config
from megaloom.training.criterion import check_criterion
from megaloom.training.datasets import open_datasets
from megaloom.training.evaluation import evaluate
from megaloom.training.inference.live import LiveModel
from megaloom.training.job import joined
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.tokenizer import with_own_tokenizer
from megaloom.training.run.usage import check_begin, prompt_prefix, usage_of
from megaloom.training.saved_models import SavedModel, SavedRun, is_run, open_source
from megaloom.training.step import Trainer
from megaloom.training.tasks.benchmarks import Benchmarks
from megaloom.training.tasks.messages import TaskScores
from megaloom.training.two_models.frozen import FrozenModel
from megaloom.training.two_models.identity import UNDER_THE_ADAPTERS, Identity
from megaloom.training.two_models.source import FrozenSource, is_the_start


def with_weights(config: Config, weights: str | None = None) -> Config:
    """Point `model.init_from` at what to evaluate: `weights`, or the run once it has a checkpoint."""
    folder = RunFolder.to_read(config.run_dir, config.checkpoint.dir)
    if weights is None and (saved_steps(folder.checkpoints) or is_megatron(config.run_dir)):
        weights = str(folder.checkpoints if folder.has_home else config.run_dir)
    if weights is None and (step := folder.saved_step()):
        raise UserError(
            f"The run saved step {step}, but {folder.checkpoints} holds no checkpoint. Restore or mount "
            "that folder, or name what to evaluate with --weights."
        )
    if weights is None and config.model.init_from is None:
        raise UserError(
            f"There is nothing to evaluate: run_dir={config.run_dir} has no checkpoint, and model.init_from "
            "is not set. Train first, or set one of them."
        )
    if weights is None:
        return config
    if is_run(weights) and not is_megatron(place_of(weights)):
        config = with_own_tokenizer(config, place_of(weights))
    return config.updated(model=read_model_section({"init_from": weights, "config_from": None}, config.model))


def evaluate_saved(config: Config, split: str = "valid", run: Config | None = None) -> dict[str, Any]:
    """The metrics of `model.init_from`. All ranks must call this. It writes nothing.

    `run` is the config before `with_weights`, whose own `init_from` may be the reference of its loss.
    """
    with joined(config) as (config, state):
        saved = open_source(config.model)
        saved.check_fields(config.model.model_dump())
        sources = _held_out_data(config, split)
        is_decoder = config.model.objective()["name"] == "next_token"
        if state.world.rank == 0 and config.data.tokenizer and is_decoder:
            tokenizer = load_tokenizer(config.data.tokenizer)
            paths = getattr(config.data, f"{split}_paths") or config.data.paths
            check_begin(paths, prompt_prefix(usage_of(saved), tokenizer), tokenizer)
        trainer = Trainer(config, state, frozen=True)
        saved.load_into(trainer.model, trainer.optimizer, state, vocab_size=config.model.vocab_size)
        trainer.optimizer.await_parameters()
        trainer.frozen_model = _frozen_model(trainer, run or config, saved)
        scope = {"weights": saved.loaded_from, "max_samples": config.train.eval_samples}
        return scope | evaluate(trainer, sources, split)


def for_tasks(config: Config, world_size: int) -> Config:
    """Without what only training needs, so that neither a teacher nor a batch size can refuse the job."""
    if not config.train.eval_tasks:
        raise UserError(
            "--tasks names no task, and nor does train.eval_tasks. Give some, as in --tasks hellaswag."
        )
    size = config.train.micro_batch
    batches = {"micro_batch_size": size, "global_batch_size": size * world_size, "batch_ramp": []}
    # Pairs would demand their loss. As conversations, which are never opened, they still tell how a turn ends.
    pairs = config.data.preferences
    data: dict[str, Any] = {"preferences": [], "conversations": pairs} if pairs else {}
    if "seq_length" not in config.data.model_fields_set and config.model.max_positions:
        data["seq_length"] = min(config.data.seq_length, config.model.max_positions)
    return config.updated(data=data, train=batches | {"preference": None, "distill": None})


def score_saved(config: Config, on_progress: Callable[[float], object]) -> tuple[str, list[TaskScores]]:
    """Where the weights of `model.init_from` are, and their scores on `train.eval_tasks`. All ranks must call this."""
    with joined(for_tasks(config, launch.world_size())) as (config, state):
        saved = open_source(config.model)
        saved.check_fields(config.model.model_dump())
        trainer = Trainer(config, state, frozen=True)
        live = LiveModel(trainer, config.data, usage_of(saved))
        with closing(Benchmarks(live, standard_errors=True)) as benchmarks:
            benchmarks.prepare()
            saved.load_into(trainer.model, trainer.optimizer, state, vocab_size=config.model.vocab_size)
            trainer.optimizer.await_parameters()
            return saved.loaded_from, benchmarks.evaluate(on_progress)


def _frozen_model(trainer: Trainer, run: Config, saved: SavedModel) -> FrozenModel | None:
    check_criterion(run)
    config = trainer.config
    if run.model.init_from is not None and is_the_start(run):
        config = with_model_sizes(config.model_copy(update={"model": run.model}))
    before = Identity.recorded_in(saved.checkpoint) if isinstance(saved, SavedRun) else None
    # Other weights than such a run's may not have begun from the reference.
    is_inside = before == Identity(str(run.model.init_from), UNDER_THE_ADAPTERS)
    if (source := FrozenSource.of(config, may_share=is_inside)) is None:
        return None
    frozen = FrozenModel(source, config, trainer.model, trainer.state)
    if before and frozen.identity.has_the_name_of(before) and before.fingerprint != UNDER_THE_ADAPTERS:
        frozen.identity.check_against(before, frozen.is_start)
    return frozen


def _held_out_data(config: Config, split: str) -> dict[str, Any]:
    data, train = config.data, config.train
    # The data sets are opened together, and an evaluation needs no corpus for training.
    held_out = data.valid_paths or data.test_paths
    stand_ins = [MOCK] if any(map(is_text, held_out)) else held_out
    paths = data.paths if data.texts or data.conversations or data.preferences else data.paths or stand_ins
    # Only data.order=megatron draws its samples by how often the run evaluates.
    interval = (train.eval_interval or train.steps) if data.order == "megatron" else None
    datasets = open_datasets(config.updated(data={"paths": paths}, train={"eval_interval": interval}))
    if not (sources := getattr(datasets, split)):
        raise UserError(
            f"There is no {split} data. Give it a larger share in data.split={data.split}, or set "
            f"data.{split}_paths."
        )
    return sources
