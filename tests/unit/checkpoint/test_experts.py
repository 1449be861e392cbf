import pytest

from megaloom import Config, pretrain
from tests.support.commands import in_turn, read_metrics, write_config
from tests.support.ranks import on_ranks

MODEL = {
    "provider": "mixtral",
    "num_layers": 2,
    "num_experts": 4,
    "ffn_size": 12,
    "bias": True,
    "router_bias_rate": 0.05,
    "mtp_depth": 1,
}


def curve(folder):
    return [(row["loss"], row["grad_norm"], row["expert_load/0"]) for row in read_metrics(folder)]


@pytest.mark.slow
def test_a_sparse_run_goes_on_under_other_layouts(tmp_path):
    config = Config.load(
        write_config(
            tmp_path,
            model=MODEL,
            train={"precision": "fp64", "steps": 6},
            optimizer={"lr": 0.01, "eps": 1e-3},
        )
    )
    pretrain(config.updated(run_dir=tmp_path / "unbroken"))
    layouts = {
        2: {"ep": 4},
        4: {"tp": 2, "pp": 2, "schedule": "zbv"},
        None: {"cp": 2, "ep": 2, "data_parallel": "zero3"},
    }
    jobs = [config.updated(parallel=layout, train={"stop_at_step": stop}) for stop, layout in layouts.items()]
    on_ranks(4, in_turn, *jobs)
    assert curve(tmp_path / "run") == [pytest.approx(row, rel=1e-10) for row in curve(tmp_path / "unbroken")]


def test_a_sparse_run_with_dropout_resumes_bit_for_bit(tmp_path):
    config = Config.load(
        write_config(tmp_path, model=MODEL | {"dropout": 0.2}, parallel={"ep": 2}, train={"steps": 4})
    )
    on_ranks(
        2, in_turn, config.updated(run_dir=tmp_path / "unbroken"), config.updated(train={"stop_at_step": 2})
    )
    on_ranks(2, pretrain, config)
    assert curve(tmp_path / "run") == curve(tmp_path / "unbroken")
