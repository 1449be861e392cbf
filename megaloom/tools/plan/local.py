"""Describes this machine by timing kernels at the sizes of a run, on all its ranks at once."""

import math
import os
import time
from collections.abc import Mapping

import numpy as np
import torch

from megaloom.core import comm, settings
from megaloom.core.costs.meta_kernels import kernels_of
from megaloom.core.costs.tracer import Tracer
from megaloom.core.device.hardware import gpu_count, gpu_memory, gpu_name, peak_flops
from megaloom.core.errors import UserError
from megaloom.core.state import ParallelState
from megaloom.models.building import parameter_shapes
from megaloom.models.families.gpt import GPTProvider
from megaloom.tools.plan.hardware import Efficiency, Hardware, Link, costed_precision
from megaloom.tools.plan.probes import Probe, Probes
from megaloom.tools.plan.timing import Rates
from megaloom.training import launch
from megaloom.training.config.checks import DTYPES, with_model_sizes
from megaloom.training.config.schema import Config
from megaloom.training.footprint.kinds import GIB
from megaloom.training.footprint.traces import Traces
from megaloom.training.job import joined

# Larger kernels would take longer to time, and run no faster.
_LARGEST = {"cpu": 1024, "cuda": 4096}
_BLOCK_FIELDS = {"head_size", "activation", "norm", "positions", "bias"}
_DROPOUTS = {"attention_dropout", "hidden_dropout"}
_MAX_CPU_RANKS = 8
_ROUNDS, _LAYERS, _TINY_LAYERS = 5, 2, 8
_COPIED, _SMALL_MESSAGE, _LARGE_MESSAGE = 2**26, 2**14, 2**23


def measure_hardware(config: Config, ranks: int) -> Hardware:
    """It takes a few seconds, during which the machine should be otherwise idle."""
    on_cpu = config.train.device == "cpu" or not gpu_count()
    limit = max(os.cpu_count() or 1, _MAX_CPU_RANKS) if on_cpu else gpu_count()
    if ranks > limit:
        raise UserError(
            f"--hardware local measures this machine, which can run {limit} ranks, not --gpus {ranks}. "
            "For a cluster, name its GPU, as in --hardware h100."
        )
    return launch.run_ranks(ranks, _measure, _sample(config, _LARGEST["cpu" if on_cpu else "cuda"], ranks))[0]


def _sample(config: Config, largest: int, ranks: int) -> Config:
    """A few standard blocks like the run's, with no parallelism, cut down to a size that is quick to time."""
    config = with_model_sizes(config)
    model, length = config.model, min(config.data.seq_length, largest)
    factor = math.ceil(model.hidden_size / largest)
    kv_heads = max(model.num_kv_heads // factor, 1)
    size = min(config.train.micro_batch, largest // length)
    fields = {name: getattr(model, name) for name in _BLOCK_FIELDS | _DROPOUTS} | {
        "num_layers": _LAYERS,
        "hidden_size": model.hidden_size // factor,
        "ffn_size": min(model.ffn_size, 4 * largest),
        "num_heads": kv_heads * max(model.num_heads // factor // kv_heads, 1),
        "num_kv_heads": kv_heads,
        "vocab_size": min(model.vocab_size or 1, 16 * largest),
        "max_positions": length,
    }
    train = {"device": config.train.device, "precision": costed_precision(config.train.precision)}
    batches = {"micro_batch_size": size, "global_batch_size": size * ranks}
    sections = {"data": {"seq_length": length}, "train": {**train, **batches, "compile": False}}
    return Config.from_dict({"model": GPTProvider(**fields), **sections})


def _measure(sample: Config) -> Hardware:
    with settings.override(checked_comm=False, check_shards=False), joined(sample) as (sample, state):
        # Without a vocabulary to speak of, a pass is all blocks. Without a width, it is all overhead.
        blocks = sample.updated(
            model={"vocab_size": 2}, train={"global_batch_size": sample.train.micro_batch}
        )
        narrow = {"hidden_size": 16, "ffn_size": 16, "num_heads": 1, "num_kv_heads": 1}
        tiny = blocks.updated(model={"num_layers": _TINY_LAYERS, **narrow}, data={"seq_length": 4})
        kernels = Probes(sample, state.device)
        probes = {"matmul": kernels.matmuls(), "attention": kernels.attention(), "loss": kernels.loss()}
        probes["blocks"], probes["optimizer"] = Probes(blocks, state.device).passes_and_update()
        probes["overhead"], probes["tiny optimizer"] = Probes(tiny, state.device).passes_and_update()
        probes["copy"] = kernels.copy(_COPIED)
        probes["small message"] = kernels.all_reduce(_SMALL_MESSAGE, state.world)
        probes["large message"] = kernels.all_reduce(_LARGE_MESSAGE, state.world)
        seconds = _median_seconds(probes, state)
        ideal = _ideal_hardware(sample, state, seconds)
        return ideal.model_copy(update={"efficiency": _efficiency(sample, blocks, ideal, seconds)})


def _median_seconds(probes: Mapping[str, Probe], state: ParallelState) -> dict[str, float]:
    """Probes take turns, so each finds the caches as cold as in a run, and all see the same noise."""
    times: dict[str, list[float]] = {name: [] for name in probes}
    for _ in range(1 + _ROUNDS):
        for name, probe in probes.items():
            comm.barrier(state.host)
            start = time.perf_counter()
            probe()
            torch.zeros((), device=state.device).item()  # Waits for a GPU.
            times[name].append(time.perf_counter() - start)
    everyone = comm.all_gather_objects(times, state.host)
    # Ranks wait for each other, so the slowest counts. The first round only warms up.
    return {name: float(np.median(np.max([rank[name][1:] for rank in everyone], axis=0))) for name in times}


def _ideal_hardware(sample: Config, state: ParallelState, seconds: Mapping[str, float]) -> Hardware:
    """The peak rates, with every kernel reaching them."""
    device, ranks = state.device, state.world.size
    if device.type == "cuda":
        name, memory = gpu_name(device), gpu_memory(device)
    else:
        name = "CPU rank of this machine"
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks
    # An all-reduce is a reduce-scatter and an all-gather.
    sent, hops = 2 * _LARGE_MESSAGE * (1 - 1 / max(ranks, 2)), 2 * math.log2(max(ranks, 2))
    gb_per_s, latency_us = sent / seconds["large message"] / 1e9, seconds["small message"] / hops * 1e6
    return Hardware(
        name=name,
        device=device.type,
        memory_gib=memory / GIB,
        tflops={sample.train.precision: peak_flops(device, DTYPES[sample.train.precision]) / 1e12},
        memory_gb_per_s=2 * _COPIED / seconds["copy"] / 1e9,
        gpus_per_node=ranks,
        node_link=Link(gb_per_s=gb_per_s, latency_us=latency_us),
        layer_overhead_us=seconds["overhead"] / _TINY_LAYERS * 1e6,
        efficiency=dict.fromkeys(Efficiency.model_fields, 1),
    )


def _efficiency(sample: Config, blocks: Config, ideal: Hardware, seconds: Mapping[str, float]) -> Efficiency:
    rates, on_meta, on_cpu = Rates(sample, ideal), Probes(sample, torch.device("meta")), ideal.device == "cpu"

    def ideal_seconds(probe: Probe) -> np.ndarray:
        tracer = Tracer()
        tracer.begin()
        with kernels_of(ideal.device), tracer:
            probe()
        return rates.by_kind(tracer.efforts)

    matmul = ideal_seconds(on_meta.matmuls())[0] / seconds["matmul"]
    # Where attention is plain GEMMs and no kernel of its own, it takes no time as such.
    attention = ideal_seconds(on_meta.attention())[1] / seconds["attention"] or 1
    # Pointwise work is what remains of a block. In a small one that is mostly noise, hence the floor.
    gemms, attending, pointwise = rates.by_kind(Traces(blocks).under(blocks).costs[1].efforts)
    block, overhead = seconds["blocks"] / _LAYERS, ideal.layer_overhead_us * 1e-6 * on_cpu
    remainder = max(block - gemms / matmul - attending / attention - overhead, block / 50)
    parameters = sum(map(math.prod, parameter_shapes(blocks.model).values()))
    return Efficiency(
        matmul=matmul,
        attention=attention,
        pointwise=pointwise / remainder,
        loss=ideal_seconds(on_meta.loss())[2] / seconds["loss"],
        optimizer=rates.optimizer(parameters, parameters) / seconds["optimizer"],
        links=1,
        # gloo's threads take the cores that would be computing.
        overlap=0 if on_cpu else Efficiency().overlap,
    )
