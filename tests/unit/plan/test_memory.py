"""The planner's arithmetic against two things that share none of it: the dry run, and the CPU's allocator."""

import pytest

from megaloom import Config
from megaloom.tools.plan import load_hardware, predict
from tests.support.ranks import on_ranks
from tests.unit.plan.helpers import EXAMPLES, allocated_peak, dry_runs, large_config, small_config

H100 = load_hardware("h100")
GPT, EXPERTS = {"provider": "gpt"}, {"provider": "mixtral", "num_experts": 4}
BF16 = {"precision": "bf16"}

VARIANTS = {
    "zero1": {},
    "ddp": {"model": GPT, "parallel": {"data_parallel": "ddp"}, "train": BF16},
    "geglu_tanh": {"model": {"activation": "geglu_tanh"}},
    "zero3": {"parallel": {"data_parallel": "zero3"}, "train": BF16},
    "dropout": {"model": GPT | {"dropout": 0.1}, "parallel": {"tp": 2}},
    "sequence": {"parallel": {"tp": 2, "sequence_parallel": True}, "train": {"recompute": "full"}},
    "gpipe": {"parallel": {"pp": 2, "schedule": "gpipe"}, "train": {"recompute": "selective", **BF16}},
    "interleaved": {"parallel": {"pp": 2, "vpp": 2}},
    "zbv": {"parallel": {"pp": 2, "schedule": "zbv"}, "train": {"recompute": "full", **BF16}},
    "ring": {"parallel": {"cp": 2}},
    "all_to_all": {"parallel": {"cp": 2, "context_parallel": "all_to_all"}, "train": BF16},
    "experts": {"model": EXPERTS | {"shared_ffn_size": 256, "dense_layers": [0]}, "parallel": {"ep": 2}},
    "lookahead": {
        "model": {"mtp_depth": 2, "mtp_shared": True},
        "parallel": {"pp": 2, "schedule": "zero_bubble"},
    },
}
# The recipes at their own width, with few enough layers and microbatches to be quick.
RECIPES = {
    "llama3_8b": (8, 4, {"tp": 1, "data_parallel": "zero3"}),
    "llama3_70b": (32, 8, {"vpp": 2}),
    "llama3_405b": (64, 4, {"pp": 2, "vpp": 2}),
    "gpt3_175b": (16, 4, {"pp": 2, "vpp": 2}),
    "mixtral_8x7b": (32, 4, {"vpp": 1}),
}


def shortened(recipe):
    gpus, layers, parallel = RECIPES[recipe]
    config = Config.load(EXAMPLES / f"{recipe}.yaml").updated(model={"num_layers": layers}, parallel=parallel)
    batch = config.parallel.layout(gpus).dp * config.train.micro_batch_size * max(config.parallel.pp, 2)
    return config.updated(train={"global_batch_size": batch}), gpus


ON_GPUS = {name: (large_config(**sections), 8) for name, sections in VARIANTS.items()}
ON_GPUS |= {recipe: shortened(recipe) for recipe in RECIPES}
# With short sequences the peak falls in the update.
_MUON = {"optimizer": {"name": "muon"}, "data": {"seq_length": 128}, "parallel": {"data_parallel": "ddp"}}
_OTHERS = {
    "lora": {"model": {"lora": {"rank": 8}}, "parallel": {"tp": 2}},
    "lora_zero3": {"model": {"lora": {"rank": 8}}, "parallel": {"data_parallel": "zero3"}},
    "t5": {"model": {"provider": "t5"}, "data": {"seq_length": 1024}},
    "t5_pipelined": {
        "model": {"provider": "t5", "num_layers": 8},
        "parallel": {"pp": 2, "tp": 2},
        "data": {"seq_length": 1024},
    },
    "bert": {"model": {"provider": "bert", "sentence_head": True}, "parallel": {"pp": 2}},
    "half_recomputed": {"train": {"recompute": 2}},
    "mostly_recomputed": {"train": {"recompute": 3}},
    "recomputed_experts": {"model": EXPERTS, "train": {"recompute": 1}, "parallel": {"pp": 2}},
    "recomputed_t5": {"model": {"provider": "t5"}, "data": {"seq_length": 1024}, "train": {"recompute": 1}},
    "recomputed_lookahead": {"model": {"mtp_depth": 2}, "train": {"recompute": 99}},
    "fp8": {"train": {"precision": "fp8"}, "parallel": {"tp": 2, "sequence_parallel": True}},
    "window": {"model": {"sliding_window": 512}, "parallel": {"cp": 2}},
    "own_block": {"model": {"provider": "tests.unit.plan.test_plan:Wider"}},
}
ON_GPUS |= {name: (large_config(**sections), 8) for name, sections in _OTHERS.items()}
ON_GPUS["muon"] = large_config(**_MUON), 8


def on_cpus(name):
    """With the fewest microbatches that reach a steady state."""
    config = small_config(**VARIANTS[name])
    layout = config.parallel.layout(2)
    return config.updated(
        train={"global_batch_size": 2 * layout.pp * layout.dp * config.train.micro_batch_size}
    )


def allocated_peaks():
    return {name: allocated_peak(on_cpus(name)) for name in VARIANTS}


@pytest.fixture(scope="module")
def dry():
    return dry_runs(ON_GPUS)


@pytest.fixture(scope="module")
def measured():
    return on_ranks(2, allocated_peaks)


@pytest.mark.parametrize("name", ON_GPUS)
def test_planned_memory_is_the_dry_runs(dry, name):
    fullest = max((rank.memory for rank in dry[name].ranks), key=sum)
    assert predict(*ON_GPUS[name], H100).memory.total == pytest.approx(fullest.total, rel=0.1)


@pytest.mark.parametrize("name", VARIANTS)
def test_planned_memory_is_what_a_cpu_run_allocates(measured, name):
    planned = predict(on_cpus(name), 2, H100.model_copy(update={"device": "cpu"}))
    assert planned.memory.total == pytest.approx(max(peaks[name] for peaks in measured), rel=0.1)


def test_muons_state_is_counted_as_the_dry_run_finds_it(dry):
    found = max(rank.memory.optimizer for rank in dry["muon"].ranks)
    assert predict(*ON_GPUS["muon"], H100).memory.optimizer == pytest.approx(found, rel=1e-4)
