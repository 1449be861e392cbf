"""The typed config of a run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from megaloom.core import hub, parallel_state
from megaloom.core.context_parallel import Method
from megaloom.core.data_parallel import Options, StrategyName
from megaloom.core.errors import UserError
from megaloom.core.paths import place_of
from megaloom.core.pipeline.schedules import FIXED_CHUNKS, V_SHAPED
from megaloom.core.rank_grid import DEFAULT_ORDER, Layout
from megaloom.core.section import Section
from megaloom.core.state import ParallelState
from megaloom.data.config import DataConfig
from megaloom.models.families.gpt import GPTProvider
from megaloom.models.families.registry import provider_name
from megaloom.models.provider import ModelProvider
from megaloom.training.config import config_file
from megaloom.training.config.checkpoint import CheckpointConfig, Folder
from megaloom.training.config.lengths import without_replaced_units
from megaloom.training.config.model import read_model_section
from megaloom.training.config.optimizer import OptimizerConfig
from megaloom.training.config.train import TrainConfig

VERSION = 1
"""Within a version no key goes or changes its default, and a new key's default does what was done before."""


class ParallelConfig(Section):
    """The data-parallel size is what remains of the world."""

    tp: PositiveInt = 1
    """Tensor-parallel size."""
    pp: PositiveInt = 1
    """Pipeline-parallel size."""
    vpp: PositiveInt = 1
    """Virtual pipeline stages (model chunks) on each pipeline rank."""
    cp: PositiveInt = 1
    """Context-parallel size: the ranks that share each sequence."""
    context_parallel: Method = "ring"
    """How attention reaches other ranks' tokens: ring attention, or Ulysses' all-to-all of tokens for heads."""
    ep: PositiveInt = 1
    """Expert-parallel size. It divides the experts among ranks that other axes already have."""
    expert_tp: PositiveInt | None = None
    """Expert tensor-parallel size: the ranks that split each expert. Default: `tp`."""
    sequence_parallel: bool = False
    """Split the residual stream's tokens over the tensor-parallel ranks."""
    schedule: Literal["1f1b", "interleaved", "gpipe", "zero_bubble", "zbv", "dualpipe_v"] = "1f1b"
    """`1f1b` is interleaved where `vpp` is above 1. `zero_bubble` has one chunk a rank; `zbv` and `dualpipe_v` two."""
    layers_per_stage: list[NonNegativeInt] | None = None
    """One count for each of the pp × vpp stages. Default: balanced by cost, the head included."""
    data_parallel: StrategyName = "zero1"
    """`ddp` and `fast_ddp` replicate. `zero1` (ZeRO-1) shards the optimizer's state, and `zero3` (ZeRO-3, FSDP) all."""
    shard_size: PositiveInt | None = None
    """Under `zero3`, how many neighbouring data-parallel ranks share one copy (HSDP). Default: all."""
    keep_gathered: bool = False
    """Under `zero3`, keep whole weights and gradients through a step, and so all-gather and reduce-scatter once."""
    reduce_in_bf16: bool = False
    """Send gradients in bf16, which halves the traffic and rounds them."""
    bucket_size: PositiveInt | None = None
    """Elements in a gradient bucket. Default: 2^25 on GPUs, 2^22 on CPUs."""
    overlap_grad_reduce: bool = True
    """All-reduce or reduce-scatter the gradient buckets during the backward pass."""
    overlap_param_gather: bool = True
    """Under `zero1`, all-gather the new weights during the next forward pass."""
    overlap_tp: bool = False
    """With `sequence_parallel`, all-gather and reduce-scatter in chunks, beside the GEMMs that depend on them."""
    overlap_ep: bool = False
    """Under `1f1b`, run a micro-batch's forward pass by turns with another's backward, to hide their all-to-alls."""
    order: str = DEFAULT_ORDER
    """The axes of the rank grid, fastest first."""
    timeout_minutes: PositiveFloat = 10.0
    """How long ranks may wait for each other before the job ends."""

    def data_parallel_options(self) -> Options:
        buckets = self.bucket_size, self.overlap_grad_reduce, self.reduce_in_bf16
        return Options(self.data_parallel, *buckets, self.shard_size, self.keep_gathered)

    @property
    def pass_order(self) -> str:
        """A key of `schedules.ORDERS`."""
        return "overlapped_1f1b" if self.overlap_ep and self.schedule != "dualpipe_v" else self.schedule

    def initialize(self) -> ParallelState:
        """Create the groups of this layout. All ranks must call this."""
        return parallel_state.initialize_model_parallel(
            self.tp,
            self.pp,
            self.vpp,
            context_parallel_size=self.cp,
            expert_model_parallel_size=self.ep,
            expert_tensor_parallel_size=self.expert_tp,
            order=self.order,
            v_shaped=self.schedule in V_SHAPED,
            distributed_timeout_minutes=self.timeout_minutes,
        )

    def layout(self, world_size: int) -> Layout:
        return Layout(world_size, self.tp, self.pp, self.vpp, self.cp, self.ep, self.expert_tp, self.order)

    @model_validator(mode="before")
    @classmethod
    def _a_v_has_two_chunks(cls, fields: Any) -> Any:
        is_v_shaped = isinstance(fields, dict) and fields.get("schedule") in V_SHAPED
        return {"vpp": 2, **fields} if is_v_shaped else fields

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if (chunks := FIXED_CHUNKS.get(self.schedule, self.vpp)) != self.vpp:
            raise ValueError(
                f"parallel.schedule={self.schedule} needs parallel.vpp={chunks}, not {self.vpp}. Leave vpp out."
            )
        if self.overlap_tp and not self.sequence_parallel:
            raise ValueError("parallel.overlap_tp needs parallel.sequence_parallel. Set that too.")
        if self.overlap_ep and self.schedule not in ("1f1b", "interleaved", "dualpipe_v"):
            raise ValueError(
                f"parallel.overlap_ep can't pair the passes of {self.schedule}. Use 1f1b or dualpipe_v."
            )
        if self.schedule == "interleaved" and self.vpp == 1:
            raise ValueError(
                "parallel.schedule=interleaved needs parallel.vpp of 2 or more. Set it, or use 1f1b."
            )
        if self.layers_per_stage is not None and len(self.layers_per_stage) != self.pp * self.vpp:
            raise ValueError(
                f"parallel.layers_per_stage has {len(self.layers_per_stage)} entries, but parallel.pp={self.pp} "
                f"× parallel.vpp={self.vpp} makes {self.pp * self.vpp} stages."
            )
        return self


class Config(Section):
    """All settings of a run. It is checked when it is made, and immutable."""

    version: int = Field(default=1, ge=1, le=VERSION)
    """Of this format. Later releases give the same keys the same meanings and defaults under it."""
    run_dir: Folder = Path("runs/default")
    """For the run's config, metrics and checkpoints. All hosts must see it, unless `checkpoint.dir` is set."""
    seed: NonNegativeInt = 1234
    """Decides the initial weights, the order of the samples and the dropout masks."""
    model: ModelProvider = Field(default_factory=GPTProvider)
    """`provider` names the class (default: gpt), and the other keys are its fields."""
    data: DataConfig = Field(default_factory=DataConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig, validate_default=True)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        overrides: Sequence[str] = (),
        provider: ModelProvider | None = None,
    ) -> Self:
        """Read a YAML file and `--section.key VALUE` flags. `provider` takes the place of `model.provider`."""
        values = {} if path is None else config_file.read_yaml(Path(path))
        return cls.from_dict(_changed(values, config_file.parse_flags(overrides)), provider)

    @classmethod
    def from_dict(cls, values: dict[str, Any], provider: ModelProvider | None = None) -> Self:
        """Read what a YAML file would hold."""
        refuse_newer(values, "The config")
        keep_hub_commits(values)  # Reading the model section may ask the hub.
        if provider is not None:
            values = values | {"model": read_model_section(values.get("model") or {}, provider)}
        return config_file.validate(cls, values)

    def updated(self, **sections: Any) -> Self:
        """A checked copy with some keys changed, as in `config.updated(train={"steps": 10})`."""
        given = self.model_dump(exclude_unset=True)
        given["model"] = self.model.model_dump(exclude_unset=True)
        values = _changed(given, sections)
        if isinstance(values["model"], dict) and "provider" not in values["model"]:
            values["model"] = config_file.validate(type(self.model), values["model"], "model")
        return self.from_dict(values)

    def to_yaml(self) -> str:
        """Every key, defaults included, as `load` reads it."""
        return config_file.write_yaml(self.model_dump(mode="json"))

    @field_validator("model", mode="before")
    @classmethod
    def _choose_provider(cls, section: Any) -> Any:
        return read_model_section(section) if isinstance(section, dict) else section

    @field_validator("train")
    @classmethod
    def _resolve_length(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        return train.resolved(info.data["data"].seq_length) if "data" in info.data else train

    @field_serializer("model", mode="wrap")
    def _name_provider(
        self, model: ModelProvider, _: SerializerFunctionWrapHandler, info: Any
    ) -> dict[str, Any]:
        fields = model.model_dump(mode=info.mode, exclude_unset=info.exclude_unset)
        return {"provider": provider_name(type(model)), **fields}


def with_provider(config: Config, provider: ModelProvider) -> Config:
    return config.updated(model=read_model_section(config.model.model_dump(exclude_unset=True), provider))


def keep_hub_commits(values: dict[str, Any]) -> None:
    """A run that goes on reads the commits that it began with."""
    run_dir, section = values.get("run_dir", Config.model_fields["run_dir"].default), values.get("checkpoint")
    with suppress(ValidationError):  # The config's own check words that better.
        if (
            isinstance(run_dir, str | Path)
            and (saving := CheckpointConfig.model_validate(section or {})).resume
        ):
            hub.keep_commits(Path(os.path.expanduser(run_dir)))
            if saving.dir is not None and _names_the_hub(values):  # Or loading a config needs no store.
                hub.keep_commits(place_of(saving.dir))


def _names_the_hub(values: dict[str, Any]) -> bool:
    sections = [
        dict(each) for key in ("model", "data") if isinstance(each := values.get(key), dict | Section)
    ]
    names = [section.get(key) for section in sections for key in ("init_from", "config_from", "tokenizer")]
    return any(
        isinstance(n, str) and n != "bytes" and hub.is_name(n) and not os.path.exists(n) for n in names
    )


def refuse_newer(values: dict[str, Any], name: str) -> None:
    """Before all other checks, which would only stumble over the keys of a later release."""
    if (version := str(values.get("version"))).isdecimal() and int(version) > VERSION:
        raise UserError(
            f"{name} has version {version}, and this megaloom reads version {VERSION}. Upgrade megaloom."
        )


def _changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return config_file.merge(without_replaced_units(values, changes), changes)
