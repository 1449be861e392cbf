"""What a steady step of the real loop asks of the driver: waits, copies, launches, and the order of streams."""

import functools
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

from megaloom import Callback, Config, pretrain
from megaloom.core.checkpoint.snapshot import Snapshot
from megaloom.core.data_parallel.bucket import Bucket
from megaloom.core.device import transfers
from megaloom.core.optimizer import lean
from megaloom.models import LlamaProvider
from megaloom.tools.cuda_stand_in import driver
from megaloom.tools.cuda_watch import waits
from megaloom.tools.cuda_watch.races import recording_races
from megaloom.training.config.config_file import merge
from tests.cuda import fake_libraries
from tests.cuda.steps import FAMILIES, LEAN, ON_STAND_IN, PACKED_CORPUS, only_on_stand_in
from tests.support.commands import write_config
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.cuda

LAYERS, MICROBATCHES = 2, 2
SPARSE = {"model": FAMILIES["mixtral"] | {"top_k": 2, "router_bias_rate": 0.01}}
DROPPING = {"capacity_factor": 0.9, "router_counts": "megatron"}


def config_in(folder, precision="bf16", kernels="torch", dp=1, **sections):
    train = {"device": "cuda", "precision": precision, "kernels": kernels, "compile": False}
    train |= {"steps": 4, "log_interval": 100, "global_batch_size": 2 * MICROBATCHES * dp}
    base = {"model": {"num_layers": LAYERS, "ffn_size": 48}, "train": train}
    return Config.load(write_config(folder, **merge(base, sections)))


class SteadyStep(Callback):
    """From the start of the third step to that of the fourth, with all that the loop does between them."""

    bytes_so_far = 0

    def before_step(self, run):
        if run.step == 3:
            self._stack, self.launches = ExitStack(), ON_STAND_IN and -driver.launches()
            self.waits = self._stack.enter_context(waits.recording_waits(torch.device("cuda")))
            self.bytes = -self.bytes_so_far
        elif run.step == 4:
            self._stack.close()
            self.launches += ON_STAND_IN and driver.launches()
            self.bytes += self.bytes_so_far


def steady_step_of(config):
    with fake_libraries.fake_libraries(ON_STAND_IN):
        pretrain(config, callbacks=[step := SteadyStep()], loggers=[])
    return step


def watch_a_step(config):
    ours = [wait for wait in steady_step_of(config).waits if wait.lines[0].file != fake_libraries.__file__]
    return Counter((wait.kind, wait.lines[0].function) for wait in ours)


QUIET = {
    "gpt-fp16-dropout": (1, "fp16", "torch", {"model": {"provider": "gpt", "dropout": 0.1}, **PACKED_CORPUS}),
    "packed-fp32": (1, "fp32", "torch", PACKED_CORPUS),
    "fp8": (1, "fp8", "torch", {}),
    "upkeep": (2, "bf16", "torch", {"train": {"gc_interval": 1, "checksum_interval": 4}}),
    "rollback": (1, "bf16", "torch", {"train": {"rollback": {"limit": 1}}}),
    "transformer-engine": (1, "fp8", "transformer_engine", PACKED_CORPUS),
    "apex": (1, "fp16", "apex", {}),
    "window": (1, "bf16", "torch", {"model": FAMILIES["mistral"]}),
    "sinks": (1, "bf16", "torch", {"model": FAMILIES["gpt_oss"], **PACKED_CORPUS}),
    "soft-cap": (
        1,
        "bf16",
        "torch",
        {"model": FAMILIES["gemma3"] | {"num_layers": 1, "full_attention_layers": []}, **PACKED_CORPUS},
    ),
    "latent": (1, "bf16", "torch", {"model": FAMILIES["deepseek_v3"] | {"top_k": 2, "expert_groups": 2}}),
    "delta-net": (1, "bf16", "torch", {"model": FAMILIES["qwen3_5"], **PACKED_CORPUS}),
    "bert": (1, "bf16", "torch", {"model": FAMILIES["bert"] | {"vocab_size": 70}}),
    "t5": (1, "bf16", "torch", {"model": FAMILIES["t5"] | {"vocab_size": 200, "decoder_length": 16}}),
    "experts": (1, "bf16", "torch", SPARSE),
    "experts-fp8": (1, "fp8", "torch", SPARSE),
    "capacity": (1, "bf16", "torch", merge(SPARSE, {"model": {"capacity_factor": 0.9}})),
    **{
        f"drop-by-{policy}": (
            1,
            "bf16",
            "torch",
            merge(SPARSE, {"model": DROPPING | {"drop_policy": policy}}),
        )
        for policy in ("position", "weight")
    },
    "offload": (1, "bf16", "torch", LEAN),
    "overlap-tp": (
        2,
        "bf16",
        "torch",
        {"parallel": {"tp": 2, "sequence_parallel": True, "overlap_tp": True}},
    ),
    "lora": (1, "bf16", "torch", {"model": {"lora": {"rank": 8}}}),
    "muon": (2, "bf16", "torch", {"optimizer": {"name": "muon"}}),
    "zero3": (2, "bf16", "torch", {"parallel": {"data_parallel": "zero3"}, "train": {"recompute": "full"}}),
    "ring": (2, "bf16", "torch", {"parallel": {"cp": 2}, **PACKED_CORPUS}),
    "all-to-all": (
        2,
        "bf16",
        "torch",
        {"parallel": {"cp": 2, "context_parallel": "all_to_all"}, **PACKED_CORPUS},
    ),
    "tp-pp-dp": (
        8,
        "bf16",
        "torch",
        {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": True}, **PACKED_CORPUS},
    ),
}


@pytest.mark.parametrize(("ranks", "precision", "kernels", "sections"), QUIET.values(), ids=QUIET)
def test_it_never_waits_nor_copies_from_pageable_memory(ranks, precision, kernels, sections, tmp_path):
    config = config_in(tmp_path, precision, kernels, **sections)
    assert on_ranks(ranks, watch_a_step, config) == [{}] * ranks


@pytest.mark.parametrize(
    ("ep", "precision", "where"),
    [(2, "bf16", "read_counts"), (2, "fp16", "read_counts"), (1, "fp16", "read_offsets")],
)
def test_experts_wait_once_a_layer_under_ep_or_without_a_grouped_kernel(ep, precision, where, tmp_path):
    config = config_in(tmp_path, precision, dp=ep, parallel={"ep": ep}, **SPARSE)
    for found in on_ranks(ep, watch_a_step, config):
        # The copy is that wait's download.
        assert found == {(kind, where): LAYERS * MICROBATCHES for kind in ("wait", "pageable copy")}


class Counts(NamedTuple):
    step_launches: float
    block_launches: float
    block_streams: float
    """The bytes of the tensors that are given to its Triton kernels, over those of the residual stream."""


# Llama 3 8B's proportions, with enough tokens that activations outweigh weights.
PROPORTIONS = {"model": {"hidden_size": 64, "num_kv_heads": 1, "ffn_size": 224}, "data": {"seq_length": 128}}


# Of torch's, Triton's and cuBLAS's kernels, under the release of torch that `make test-cuda` installs.
BUDGETS = {
    "dense": ("bf16", {}, Counts(363, 37, 58.1)),
    "sparse": ("bf16", SPARSE, Counts(648, 106.5, 54.1)),
    "fp8": ("fp8", {}, Counts(487, 68, 112.8)),
    "sparse-block-fp8": ("fp8", {**SPARSE, "train": {"fp8_scaling": "block"}}, Counts(844, 155.5, 156.1)),
}


def count_a_step(config):
    """A block's counts are what a layer adds to a microbatch, with its share of the update."""
    shorter = config.updated(run_dir=config.run_dir.with_name("shorter"), model={"num_layers": LAYERS - 1})
    if ON_STAND_IN:
        count_bytes()
    whole, rest = (steady_step_of(each) for each in (config, shorter))
    stream = 2 * config.train.micro_batch * config.data.seq_length * config.model.hidden_size
    added = (whole.launches - rest.launches, (whole.bytes - rest.bytes) / stream)
    return whole.waits, Counts(whole.launches, *(each / MICROBATCHES for each in added))


def count_bytes():
    from megaloom.tools.cuda_stand_in import triton_values

    def count(*given):
        tensors = {each.data_ptr(): each for each in tree_leaves(given) if isinstance(each, torch.Tensor)}
        SteadyStep.bytes_so_far += sum(each.nbytes for each in tensors.values())

    run = triton_values.CachingAutotuner.run
    triton_values.CachingAutotuner.run = lambda *args, **options: count(args) or run(*args, **options)


@pytest.mark.parametrize(("precision", "sections", "budgets"), BUDGETS.values(), ids=BUDGETS)
def test_a_compiled_step_never_waits_and_keeps_to_its_budgets(precision, sections, budgets, tmp_path):
    sections = functools.reduce(merge, [PROPORTIONS, PACKED_CORPUS, sections, {"train": {"compile": True}}])
    config = config_in(tmp_path, precision, **sections)
    [(found, counts)] = on_ranks(1, count_a_step, config)
    assert found == []
    if ON_STAND_IN and torch.__version__.startswith("2.14."):
        for count, budget in zip(counts, budgets, strict=True):
            assert count <= budget, f"Each step pays for these: {counts}"
            assert count > 0.95 * budget, f"Lower the budget, so that it keeps what was gained: {counts}"


PLANTED = {
    "item": (lambda x: x.sum().item(), {"wait"}),
    "a branch": (lambda x: bool(x.any()), {"wait"}),
    "synchronize": (lambda x: torch.cuda.synchronize(), {"wait"}),
    "a mask": (lambda x: x[x > 0], {"wait"}),
    "a download": (lambda x: x.cpu(), {"wait", "pageable copy"}),
    "a blocking upload": (lambda x: torch.ones(3).to(x.device), {"wait", "pageable copy"}),
    "a pageable upload": (lambda x: torch.ones(3).to(x.device, non_blocking=True), {"pageable copy"}),
    "a pinned upload": (lambda x: transfers.to_device(torch.ones(3), x.device), set()),
}


def kinds_of_planted_waits(as_on_a_gpu):
    if as_on_a_gpu:
        waits.is_stand_in = lambda device: False
    kinds, values = {}, torch.ones(4, device="cuda")
    for name, (plant, _) in PLANTED.items():
        with waits.recording_waits(values.device) as found:
            plant(values)
        assert all(__file__ in [line.file for line in wait.lines[:2]] for wait in found)
        kinds[name] = {wait.kind for wait in found}
    return kinds


@pytest.mark.parametrize("as_on_a_gpu", [pytest.param(False, marks=only_on_stand_in), True])
def test_planted_waits_and_copies_are_caught(as_on_a_gpu):
    assert on_ranks(1, kinds_of_planted_waits, as_on_a_gpu) == [
        {name: kinds for name, (_, kinds) in PLANTED.items()}
    ]


def on_a_side_stream(function):
    def racing(*args):
        with torch.cuda.stream(torch.cuda.Stream()):
            return function(*args)

    return racing


RACES = {
    "data step": (LlamaProvider, "data_step"),
    "buckets": (Bucket, "publish"),
    "save": (Snapshot, "take"),
    "offload": (lean, "_adamw"),
}


def races_in_a_run(config, planted):
    if planted is not None:
        owner, name = RACES[planted]
        setattr(owner, name, on_a_side_stream(getattr(owner, name)))
    with recording_races() as races:
        pretrain(config, loggers=[])
    return races


@pytest.mark.parametrize(("strategy", "state"), [("zero1", {}), ("zero3", {}), ("zero1", LEAN)])
def test_the_sanitizer_finds_no_race_in_the_data_step_the_buckets_or_a_save(strategy, state, tmp_path):
    parallel = {"data_parallel": strategy, "bucket_size": 3000}
    config = config_in(
        tmp_path, dp=2, parallel=parallel, checkpoint={"interval": 2}, **PACKED_CORPUS, **state
    )
    assert on_ranks(2, races_in_a_run, config, None) == [[], []]
    assert len(list(config.run_dir.glob("checkpoints/step_*"))) == 2


@pytest.mark.parametrize(
    ("planted", "file"),
    [
        ("data step", "device/transfers.py"),
        ("buckets", "bucket.py"),
        ("save", "snapshot.py"),
        ("offload", "lean.py"),
    ],
)
def test_a_planted_race_is_caught(planted, file, tmp_path):
    config = config_in(tmp_path, checkpoint={"interval": 2}, **LEAN if planted == "offload" else {})
    [races] = on_ranks(1, races_in_a_run, config, planted)
    assert any(file in race for race in races)
