import json
import math

import pytest
import yaml

from megaloom import Config
from megaloom.cli import main
from megaloom.core.pipeline.schedules import build_schedule
from megaloom.models.building import parameter_shapes
from megaloom.models.families.llama import LlamaProvider
from megaloom.models.layers.mlp import MLP
from megaloom.tools.plan import load_hardware, measure_hardware, plan, predict, summary
from megaloom.training.config.checks import check_run
from megaloom.training.config.schema import ParallelConfig
from megaloom.training.footprint.pipeline import idle_microbatches
from tests.support.schedules import simulate
from tests.unit.plan.helpers import EXAMPLES, large_config, small_config

H100 = load_hardware("h100")
LLAMA_8B = EXAMPLES / "llama3_8b.yaml"
OWN_GPU = {
    "memory_gib": 24,
    "tflops": {"bf16": 100},
    "memory_gb_per_s": 900,
    "gpus_per_node": 4,
    "node_link": {"gb_per_s": 20, "latency_us": 15},
}


def parameter_count(config):
    return sum(map(math.prod, parameter_shapes(config.model).values()))


@pytest.fixture
def run_plan(capsys):
    def run(config, flags):
        status = main(["plan", str(config), *flags.split()])
        output = capsys.readouterr()
        return status, output.out, output.err

    return run


def test_json_lists_legal_layouts_that_fit_fastest_first(run_plan):
    status, text, _ = run_plan(LLAMA_8B, "--gpus 8 --hardware h100 --json")
    entries = json.loads(text)
    assert status == 0 and len(entries) > 20
    assert [entry["mfu"] for entry in entries] == sorted((entry["mfu"] for entry in entries), reverse=True)
    assert len({str(entry["parallel"]) for entry in entries}) == len(entries)
    for entry in entries[::7]:
        config = Config.load(LLAMA_8B, entry["flags"])
        check_run(config, 8)
        assert config.parallel.model_dump(mode="json") == entry["parallel"]
        assert entry["predicted"] and 0 < entry["mfu"] < 1 and entry["memory_gib"] < 80
        assert predict(config, 8, H100).memory.total / 2**30 == entry["memory_gib"]


def test_the_table_is_labelled_and_ends_with_flags_that_keep_what_was_pinned(run_plan):
    _, text, _ = run_plan(LLAMA_8B, "--gpus 16 --hardware A100 --parallel.tp 4 --top 3")
    assert "8,030,261,248 parameters" in text and "Predictions, not measurements, for the fastest 3" in text
    flags = text.splitlines()[-1].split()
    assert "--parallel.tp" not in flags and "(tp 4 " in text


@pytest.mark.parametrize(
    ("model", "parallel", "switch"),
    [
        ({}, {"tp": 8, "sequence_parallel": True}, "overlap_tp"),
        ({"provider": "mixtral", "num_layers": 4}, {"tp": 1, "ep": 8}, "overlap_ep"),
        ({"num_layers": 8}, {"tp": 1, "data_parallel": "zero3"}, "keep_gathered"),
    ],
)
def test_a_switch_is_chosen_where_it_saves_exposed_communication(model, parallel, switch):
    rate = 200 if switch == "overlap_tp" else 40
    slow = H100.model_copy(update={"node_link": H100.node_link.model_copy(update={"gb_per_s": rate})})
    config = Config.load(LLAMA_8B).updated(model=model, parallel={"sequence_parallel": False} | parallel)
    off, on = (predict(config.updated(parallel={switch: each}), 8, slow).time for each in (False, True))
    assert on.communication < 0.8 * off.communication and on.hidden > 0
    pinned = ParallelConfig.model_fields.keys() - {switch}
    assert getattr(plan(config, 8, slow, pinned).fitting[0].config.parallel, switch)


@pytest.mark.slow
def test_microbatch_size_and_recompute_are_chosen_only_if_unset():
    def choices(config):
        trains = [entry.config.train for entry in plan(config, 4, H100).fitting]
        return {(train.micro_batch_size, train.recompute) for train in trains}

    assert choices(large_config(train={"recompute": "full"})) == {(2, "full")}
    unset = Config.from_dict({"model": Config.load(LLAMA_8B).model, "data": {"seq_length": 8192}})
    sizes, recomputes = zip(*choices(unset), strict=True)
    # Where some layers must be recomputed, it takes the fewest.
    assert max(sizes) > 1 and {"none", 1, 2} <= set(recomputes)


@pytest.mark.parametrize(
    ("recipe", "gpus", "billions"),
    [
        ("llama3_8b", 8, 8),
        ("llama3_70b", 1024, 71),
        ("llama3_405b", 16384, 406),
        ("gpt3_175b", 1024, 175),
        ("mixtral_8x7b", 64, 47),
        ("deepseek_v3_671b", 2048, 671),
        ("glm4_5_air", 128, 107),
        ("gemma3_27b", 64, 27),
        ("gpt_oss_20b", 32, 21),
        ("nemotron3_nano_30b_a3b", 32, 32),
        ("qwen3_5_27b", 64, 27),
        ("qwen3_5_35b_a3b", 32, 35),
        ("qwen3_next_80b_a3b", 128, 80),
    ],
)
def test_recipes_have_their_models_size_and_fit(recipe, gpus, billions):
    prediction = predict(Config.load(EXAMPLES / f"{recipe}.yaml"), gpus, H100)
    assert round(parameter_count(prediction.config) / 1e9) == billions
    assert prediction.fits


@pytest.mark.parametrize(
    "fields",
    [
        {"provider": "gpt", "mtp_depth": 2},
        {"qkv_bias": True, "norm_placement": "post"},
        {
            "provider": "mixtral",
            "bias": True,
            "shared_ffn_size": 64,
            "dense_layers": [1],
            "mtp_depth": 2,
            "mtp_shared": True,
        },
    ],
)
def test_parameters_are_counted_exactly(fields):
    prediction = predict(large_config(model=fields), 1, H100)
    assert prediction.memory.weights == 2 * parameter_count(prediction.config)


def warnings(config, hardware=H100):
    return " ".join(summary.blind_spots(plan(config, 1, hardware)))


class Wider(LlamaProvider):
    def build_mlp(self, layer):
        return MLP(layer, size=4 * self.ffn_size)


def test_a_providers_own_sizes_get_the_plan_of_the_config_with_those_sizes():
    built, configured = (
        large_config(Wider(), model={"ffn_size": 1024}),
        large_config(model={"ffn_size": 4096}),
    )
    plans = [summary.as_json(plan(config, 4, H100)) for config in (built, configured)]
    assert plans[0] == plans[1] != [] and not warnings(built)


class Peeking(MLP):
    def forward(self, hidden, microbatch):
        return super().forward(hidden, microbatch) * hidden.abs().max().item()


class PeekingLlama(LlamaProvider):
    def build_mlp(self, layer):
        return Peeking(layer)


def test_a_block_that_needs_values_is_costed_as_a_standard_one_and_named():
    config = large_config(PeekingLlama())
    assert predict(config, 1, H100).time == predict(large_config(), 1, H100).time
    assert "hidden.abs().max().item()) needs a tensor's values" in warnings(config)


def test_fp8_is_faster_only_where_the_hardware_has_a_rate_for_it():
    model = {"hidden_size": 8192, "num_heads": 64}
    fp8, bf16 = (large_config(model=model, train={"precision": name}) for name in ("fp8", "bf16"))
    a100 = load_hardware("a100")
    assert predict(fp8, 1, H100).time.total < 0.9 * predict(bf16, 1, H100).time.total
    assert predict(fp8, 1, a100).time.total > predict(bf16, 1, a100).time.total
    assert "no rate for fp8" in warnings(fp8, a100) and not warnings(fp8)


def test_lora_saves_the_time_of_the_weight_gradients():
    full, lora = (predict(large_config(model=model), 1, H100) for model in ({}, {"lora": {"rank": 8}}))
    assert lora.time.total < full.time.total and lora.memory.optimizer < full.memory.optimizer / 50


def test_every_layout_can_run_the_whole_batch_ramp():
    train = {"global_batch_size": 64, "batch_ramp": [{"batch_size": 4, "until_steps": 5}]}
    config = Config.from_dict({"model": {"num_layers": 2, "vocab_size": 1000}, "train": train})
    sizes = {entry.layout.dp * entry.config.train.micro_batch_size for entry in plan(config, 8, H100).fitting}
    assert max(sizes) == 4


@pytest.mark.parametrize(
    ("schedule", "vpp"), [("1f1b", 1), ("1f1b", 3), ("gpipe", 1), ("zero_bubble", 1), ("zbv", 2)]
)
@pytest.mark.parametrize("microbatches", [2, 32])
def test_the_bubble_is_the_simulators(schedule, vpp, microbatches):
    idle = idle_microbatches(ParallelConfig(pp=4, vpp=vpp, schedule=schedule), microbatches, 2, 1)
    simulated = simulate(build_schedule(schedule, 4, vpp, microbatches))
    assert idle / (idle + microbatches) == pytest.approx(simulated.bubble)


def test_tensor_parallelism_across_nodes_is_slower():
    config = large_config(parallel={"tp": 8})
    split = H100.model_copy(update={"gpus_per_node": 4})
    assert predict(config, 8, split).time.communication > 1.5 * predict(config, 8, H100).time.communication


# Megatron-LM's README: heads, hidden size, layers, tp, pp, GPUs, batch, TFLOP/s a GPU.
@pytest.mark.parametrize(
    "row",
    [
        (16, 2048, 24, 1, 1, 48, 192, 408.8),
        (32, 4096, 30, 2, 1, 96, 192, 465.9),
        (48, 6144, 32, 4, 1, 192, 192, 489.1),
        (56, 7168, 48, 8, 1, 384, 192, 459.6),
        (64, 8192, 84, 8, 2, 768, 384, 419.7),
        (80, 10240, 92, 8, 4, 1536, 768, 420.5),
        (96, 12288, 96, 8, 6, 2304, 1152, 432.8),
        (128, 16384, 96, 8, 8, 3072, 1536, 474.4),
        (144, 18432, 112, 8, 16, 6144, 3072, 459.9),
    ],
)
def test_published_megatron_runs_fit_and_are_near_their_speed(row):
    heads, hidden, layers, tp, pp, gpus, batch, tflops = row
    sections = {
        "model": {"num_heads": heads, "hidden_size": hidden, "num_layers": layers, "vocab_size": 131072},
        "data": {"seq_length": 4096},
        "parallel": {"tp": tp, "pp": pp},
        "train": {"global_batch_size": batch},
    }
    best = plan(Config.from_dict(sections), gpus, H100, pinned=["tp", "pp", "cp"]).fitting[0]
    assert best.mfu * 989 == pytest.approx(tflops, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpus 1 --hardware h100", "optimizer alone need about 2 GPUs"),
        ("--gpus 4 --hardware h100 --train.micro_batch_size 16 --train.recompute none", "It fits with"),
        (
            "--gpus 4 --hardware h100 --data.seq_length 1048576 --model.vocab_size 1024",
            "shorter data.seq_length",
        ),
        ("--gpus 3 --hardware h100 --parallel.pp 1", "train.global_batch_size=128 is not a multiple"),
        ("--gpus 8 --hardware h1000", "Did you mean h100?"),
        ("--gpus 8 --hardware missing.yaml", "missing.yaml"),
        ("--gpus 8 --hardware h100 --train.precision fp64", "no rate for train.precision=fp64"),
        ("--gpus 9999 --hardware local", "measures this machine"),
    ],
)
def test_a_refusal_says_why(run_plan, flags, words):
    status, text, error = run_plan(LLAMA_8B, flags)
    assert (status, text) == (2, "") and words in error


@pytest.mark.parametrize(
    ("changes", "gpus", "words"),
    [
        ({"memory_gib": 80}, 4, "4 × mine"),
        ({}, 8, "no network"),
        ({"memory_gb": 24}, 4, "Did you mean memory_gib?"),
        ({"memory_gib": "24 GB"}, 4, "mine.yaml: memory_gib=24 GB"),
    ],
)
def test_a_hardware_file_of_ones_own(run_plan, tmp_path, changes, gpus, words):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(OWN_GPU | changes))
    assert words in "".join(run_plan(LLAMA_8B, f"--gpus {gpus} --hardware {tmp_path / 'mine.yaml'}")[1:])


def test_newer_gpus_are_predicted_to_be_faster():
    names = ["a100", "h100", "h200", "b200"]
    times = [predict(Config.load(LLAMA_8B), 8, load_hardware(name)).time.total for name in names]
    assert times == sorted(times, reverse=True)


def test_this_machine_can_be_measured_and_planned_for():
    config = small_config()
    hardware = measure_hardware(config, 2)
    assert (hardware.device, hardware.gpus_per_node, list(hardware.tflops)) == ("cpu", 2, ["fp32"])
    layouts = {
        (entry.layout.tp, entry.layout.pp, entry.layout.dp) for entry in plan(config, 2, hardware).fitting
    }
    assert layouts >= {(2, 1, 1), (1, 2, 1), (1, 1, 2)}
