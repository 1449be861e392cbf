"""The `train` section of the config."""

import os
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from megaloom.core.errors import UserError
from megaloom.core.kernels.backend import BackendName
from megaloom.core.section import Count, Section
from megaloom.models.stage_plan import Recompute
from megaloom.training.config.lengths import UNITS, BatchPlan, check_one_unit, read_steps
from megaloom.training.config.losses import DistillConfig, PreferenceConfig


class RampStage(Section):
    batch_size: PositiveInt
    until_steps: Count | None = None
    """The stage ends once the run has done so many steps."""
    until_samples: Count | None = None
    """Or once it has read so many samples."""
    until_tokens: Count | None = None
    """Or so many tokens."""

    @property
    def end(self) -> tuple[str, int]:
        return next((unit, count) for unit in UNITS if (count := getattr(self, f"until_{unit}")))

    @model_validator(mode="after")
    def _check_end(self) -> Self:
        if sum(getattr(self, f"until_{unit}") is not None for unit in UNITS) != 1:
            raise ValueError(
                f"The stage of train.batch_ramp with batch_size={self.batch_size} needs exactly one of "
                "until_steps, until_samples and until_tokens."
            )
        return self


class ProfileConfig(Section):
    steps: str
    """As in `10-12,500`. Each range gets a trace in the run's `profile` folder."""
    ranks: list[NonNegativeInt] = Field(default=[0], min_length=1)

    @field_validator("steps", mode="before")
    @classmethod
    def _read_steps(cls, value: Any) -> str | None:
        return read_steps(value, "train.profile.steps")


class WandbConfig(Section):
    project: str
    entity: str | None = None
    name: str | None = None
    """Default: the run folder's name."""
    mode: Literal["online", "offline"] | None = None
    """Default: what wandb's own settings say."""


class RollbackConfig(Section):
    limit: PositiveInt = 3
    """Give up after so many rollbacks at one place. Setting any of these keys turns rollback on."""
    skip_steps: NonNegativeInt = 10
    """Besides the bad steps, pass over the data of so many before them, since the cause often comes first."""


class TrainConfig(Section):
    steps: Count = 100
    samples: Count | None = None
    """In place of `steps`: the run has the most whole steps that read no more sequences than this."""
    tokens: Count | None = None
    """In place of `steps`. Here and in the schedules, a sample counts as `data.seq_length` tokens."""
    stop_at_step: PositiveInt | None = None
    """Save and exit after this step, leaving the schedule as it is."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit once this job has run so long. Leave room for two more steps and a save."""
    global_batch_size: PositiveInt = 16
    """Sequences in a step, over all ranks. Gradient accumulation makes it up from micro-batches."""
    batch_ramp: list[RampStage] = Field(default_factory=list)
    """Batch size ramp-up: the stages, in order, that come before `global_batch_size`."""
    micro_batch_size: PositiveInt | Literal["auto"] = 1
    """Sequences in one forward pass on one data-parallel rank. `auto` is the most that are predicted to fit."""
    loss_mean: Literal["tokens", "microbatches"] = "tokens"
    """What the gradient weighs alike. `microbatches` is Megatron's default. The logged loss is always by token."""
    preference: PreferenceConfig | None = None
    """Train on the pairs of `data.preferences`."""
    distill: DistillConfig | None = None
    """Learn a frozen teacher's distribution over the next token."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp8", "fp32", "fp64"] = "auto"
    """`auto` is bf16 where the hardware has it, else fp32. `fp8` is bf16 with the linear layers' GEMMs in 8 bits."""
    fp8_scaling: Literal["tensor", "block"] = "tensor"
    """For fp8: one scale for each tensor, or as in DeepSeek-V3 for each 1×128 activations and 128×128 weights."""
    kernels: BackendName = "torch"
    """Whose kernels to use. Parameters and checkpoints are the same with each."""
    compile: bool | Literal["auto"] = "auto"
    """Run blocks under torch.compile. `auto` is on for CUDA only, since a CPU needs a C++ compiler for it."""
    recompute: Recompute = "none"
    """Activation checkpointing: backward recomputes attention's core (`selective`), all blocks, or so many a stage."""
    deterministic: bool = False
    """Use only kernels that give the same bits every time. CPU kernels always do."""
    initial_loss_scale: Annotated[float, Field(ge=1)] = 2.0**16
    """For fp16's dynamic loss scaling."""
    loss_scale_window: PositiveInt = 1000
    """For fp16: the good steps after which the scale doubles."""
    max_skipped_steps: PositiveInt = 50
    """Stop after this many steps in a row were skipped for a non-finite gradient. With `rollback`, roll back."""
    skip_data: str | None = None
    """Steps, as in `100-110,250`, that pass over their samples and train nothing."""
    rollback: RollbackConfig | None = None
    """After a divergence, reload the last sound checkpoint, pass over that data, and go on."""
    spike_threshold: PositiveFloat | None = 6.0
    """Flag a loss that is so many standard deviations above its recent mean. `null` flags none."""
    log_interval: PositiveInt = 1
    """Steps between rows of metrics. The host waits for the device only on these."""
    eval_interval: PositiveInt | None = None
    """Steps between validations, and `eval_tasks`. If set, the last step also runs the validation and test sets."""
    eval_batches: PositiveInt | None = 10
    """Global batches of each source in an evaluation. `null` takes all."""
    eval_batch_size: PositiveInt | None = None
    """Sequences in each of those. Default: `global_batch_size`."""
    eval_tasks: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Benchmarks of lm-evaluation-harness, by name, YAML file or folder, at each `eval_interval` and the last step."""
    eval_shots: NonNegativeInt | None = None
    """Solved examples before each question of those tasks. Default: each task's own number."""
    eval_limit: PositiveInt | None = None
    """Take only the first so many documents of each task."""
    eval_chat: bool = False
    """Put the tasks' questions in the tokenizer's chat template."""
    eval_unsafe_code: bool = False
    """Allow tasks that run the code which the model writes."""
    checksum_interval: PositiveInt | None = None
    """Steps between checks that all copies of each weight are the same. A difference ends the run."""
    slow_rank_ratio: Annotated[float, Field(gt=1)] | None = 1.25
    """Name a straggler, whose own work keeps taking so many times as long as its peers'. `null` times none."""
    gc_interval: PositiveInt | None = None
    """Steps between garbage collections, which all ranks then do together. `null` leaves them to Python."""
    profile: ProfileConfig | None = None
    """Record steps with torch's profiler."""
    wandb: WandbConfig | None = None
    """Log to Weights & Biases too. It needs the `wandb` extra."""

    _sample_tokens: int = PrivateAttr(default=1)

    @property
    def micro_batch(self) -> int:
        """`micro_batch_size` as a number. Until a job has resolved it, `auto` counts as 1."""
        return 1 if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def batches(self) -> BatchPlan:
        stages = [
            (stage.batch_size, stage.until_steps, self.in_samples(stage.until_samples, stage.until_tokens))
            for stage in self.batch_ramp
        ]
        return BatchPlan(stages, self.global_batch_size)

    @property
    def total_samples(self) -> int:
        """What the data sets are asked for. A length in samples or tokens may leave part of a batch unread."""
        if self.tokens:
            return self.tokens // self._sample_tokens
        return self.samples or self.batches.samples_after(self.steps)

    @property
    def eval_samples(self) -> int | None:
        """The most that an evaluation takes from each source."""
        return self.eval_batches and self.eval_batches * (self.eval_batch_size or self.global_batch_size)

    def samples_of(self, step: int) -> range:
        """The positions in the sample order that a step reads, in a run that had these batch sizes throughout."""
        return self.batches.samples_of(step)

    def in_samples(self, samples: int | None, tokens: int | None) -> int | None:
        """A length that is given in either unit, or in neither."""
        return -(-tokens // self._sample_tokens) if tokens else samples

    def resolved(self, seq_length: int) -> Self:
        """A copy in which tokens have a meaning, and `steps` is the run's length however that was given."""
        train = self.model_copy()
        train._sample_tokens = seq_length
        if not (self.samples or self.tokens):
            return train
        if not (steps := train.batches.steps_within(train.total_samples)):
            given = f"train.samples={self.samples}" if self.samples else f"train.tokens={self.tokens}"
            raise ValueError(
                f"{given} is less than one step of {len(train.samples_of(1))} × {seq_length} tokens. Raise it."
            )
        return train.model_copy(update={"steps": steps})

    def check_batches(self, dp: int, first_step: int | None = None) -> None:
        """The ramp is checked only from a `first_step`, so that a run can move to more ranks once it is past."""
        ramp = [] if first_step is None else self.batches.sizes_from(first_step)
        for size in (self.global_batch_size, *ramp):
            if size % (self.micro_batch * dp):
                key = "global_batch_size" if size == self.global_batch_size else "batch_ramp.batch_size"
                raise UserError(
                    f"train.{key}={size} is not a multiple of "
                    f"train.micro_batch_size={self.micro_batch_size} × {dp} data-parallel ranks. "
                    f"Use a multiple of {self.micro_batch * dp}."
                )

    @model_validator(mode="before")
    @classmethod
    def _check_length(cls, fields: Any) -> Any:
        check_one_unit(fields, "train")
        return fields

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.fp8_scaling == "block" and (self.precision != "fp8" or self.kernels == "transformer_engine"):
            raise ValueError(
                "train.fp8_scaling=block needs train.precision=fp8, and kernels other than transformer_engine."
            )
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_batch_size and self.eval_batches is None:
            raise ValueError("train.eval_batch_size has no effect with train.eval_batches=null. Remove it.")
        for key in () if self.eval_tasks else ("eval_shots", "eval_limit", "eval_chat", "eval_unsafe_code"):
            if getattr(self, key) is not type(self).model_fields[key].default:
                raise ValueError(
                    f"train.{key} has no effect without train.eval_tasks. Name some, or remove it."
                )
        return self

    @field_validator("eval_tasks", mode="before")
    @classmethod
    def _read_tasks(cls, value: Any) -> Any:
        """A flag can't tell a list of one from its item, and the harness's users write a,b."""
        if isinstance(value, list | tuple):
            return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]
        return value.split(",") if isinstance(value, str) else [] if value is None else value

    @field_validator("batch_ramp")
    @classmethod
    def _check_ramp(cls, stages: list[RampStage]) -> list[RampStage]:
        for (unit, end), (next_unit, next_end) in pairwise(stage.end for stage in stages):
            if unit != next_unit or next_end <= end:
                raise ValueError(
                    f"train.batch_ramp has until_{next_unit}={next_end} after until_{unit}={end}. The ends count "
                    "from the start of the run, so give them in one unit and in rising order."
                )
        return stages

    @field_validator("micro_batch_size", mode="before")
    @classmethod
    def _check_auto(cls, value: Any) -> Any:
        if isinstance(value, str) and value.isalpha() and value != "auto":
            raise ValueError(
                f"train.micro_batch_size={value}: it should be a number of sequences, or 'auto'."
            )
        return value

    @field_validator("recompute", mode="before")
    @classmethod
    def _check_recompute(cls, value: Any) -> Any:
        if value not in ("none", "selective", "full") and not str(value).isdecimal():
            raise ValueError(
                f"train.recompute={value}: it should be 'none', 'selective' or 'full', or a number of layers."
            )
        return value

    @field_validator("skip_data", mode="before")
    @classmethod
    def _read_skipped(cls, value: Any) -> str | None:
        return read_steps(value, "train.skip_data")

    @model_serializer(mode="wrap")
    def _leave_out_derived_steps(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """They would go stale in a copy with another batch size."""
        fields = dump(self)
        if self.samples or self.tokens:
            fields.pop("steps", None)
        return fields
