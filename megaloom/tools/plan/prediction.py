"""The memory and speed of one config on given hardware."""

from dataclasses import dataclass
from functools import cached_property

from megaloom.core.errors import UserError, either
from megaloom.core.rank_grid import Layout
from megaloom.tools.plan.hardware import Hardware, costed_precision
from megaloom.tools.plan.timing import StepTime, Timing
from megaloom.training.build import stage_layers
from megaloom.training.config.checks import check_run, with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.criterion import check_criterion
from megaloom.training.footprint.kinds import Footprint
from megaloom.training.footprint.micro_batch import with_micro_batch_size
from megaloom.training.footprint.peak import peak_footprint
from megaloom.training.footprint.pipeline import RankLoad, rank_loads
from megaloom.training.footprint.traces import Traced, Traces


@dataclass(frozen=True)
class Prediction:
    config: Config
    layout: Layout
    hardware: Hardware
    stages: tuple[range, ...]
    """The layers of each."""
    traces: Traces

    @property
    def microbatches(self) -> int:
        return self.config.train.global_batch_size // (self.config.train.micro_batch * self.layout.dp)

    @cached_property
    def memory(self) -> Footprint:
        """Of the fullest rank."""
        return peak_footprint(self.config, self.layout, self._traced, self._loads, self.microbatches)

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.hardware.usable_bytes

    @cached_property
    def time(self) -> StepTime:
        return Timing(self.config, self.layout, self._traced, self.hardware, self.microbatches).step(
            self._loads
        )

    @property
    def tokens_per_s(self) -> float:
        return self.config.train.global_batch_size * self.config.data.seq_length / self.time.total

    @property
    def mfu(self) -> float:
        flops = self.tokens_per_s * self.config.model.flops_per_token(self.config.data.seq_length)
        peak = self.hardware.tflops[costed_precision(self.config.train.precision)] * 1e12
        return flops / (peak * self.layout.world_size)

    @property
    def days(self) -> float:
        train = self.config.train
        return train.total_samples / train.global_batch_size * self.time.total / 86400

    @cached_property
    def _loads(self) -> list[RankLoad]:
        kinds = self.traces.kinds_in(self.config, self.stages)
        return rank_loads(self.config.parallel, self.stages, kinds, self.microbatches)

    @cached_property
    def _traced(self) -> Traced:
        return self.traces.under(self.config)


def predict(config: Config, gpus: int, hardware: Hardware) -> Prediction:
    """For the config's own layout."""
    config = resolved(config, gpus, hardware)
    layout = legal_layout(config, gpus)
    config = with_micro_batch_size(config, layout, hardware.usable_bytes)
    return Prediction(config, layout, hardware, tuple(stage_layers(config)), Traces(config))


def resolved(config: Config, gpus: int, hardware: Hardware) -> Config:
    """Fill in what the trainer would on this hardware."""
    train = config.train
    precision = train.precision
    if precision == "auto":
        precision = "bf16" if "bf16" in hardware.tflops else "fp32"
    if costed_precision(precision) not in hardware.tflops:
        raise UserError(
            f"{hardware.name} has no rate for train.precision={precision}. Use {either(hardware.tflops)}, or "
            "add it under tflops in a hardware file."
        )
    if gpus > hardware.gpus_per_node and hardware.network is None:
        raise UserError(
            f"--gpus {gpus} needs several nodes of {hardware.name}, which has gpus_per_node="
            f"{hardware.gpus_per_node} and no network. Add one, as in network: {{gb_per_s: 50, latency_us: 25}}."
        )
    check_criterion(config)
    compiles = hardware.device == "cuda" if train.compile == "auto" else train.compile
    choices = {"device": hardware.device, "precision": precision, "compile": compiles}
    return with_model_sizes(config).updated(train=choices)


def legal_layout(config: Config, gpus: int) -> Layout:
    """Raises the trainer's own refusal, unless it is about the machine that the planner runs on."""
    anywhere = config.train.model_copy(update={"device": "auto", "compile": False, "kernels": "torch"})
    check_run(config.model_copy(update={"train": anywhere}), gpus)
    layout = config.parallel.layout(gpus)
    config.train.check_batches(layout.dp, first_step=1)
    return layout
