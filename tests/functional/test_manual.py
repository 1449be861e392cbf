"""The examples, as they are written. The tutorial runs from a plain install."""

import pytest
import yaml

from megaloom import Config, pretrain
from megaloom.tools.verify.trial import make_trial
from tests.support.commands import ROOT
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import hub_folder


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_legal_and_trains_once_shrunk(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    if source := yaml.safe_load(recipe.read_text())["model"].get("init_from"):
        hub_folder(source)
    config = make_trial(Config.load(recipe), None, tmp_path, on_cpu=True).config
    alone = Config.from_dict(config.model_dump(exclude_unset=True) | {"model": config.model, "parallel": {}})
    row = pretrain(alone.updated(run_dir=tmp_path / "run", train={"steps": 1}))
    assert 0 < row["grad_norm"] < float("inf")


def count_with_grpo(flags):
    from examples import grpo

    return pretrain(grpo.configured(flags.split()), callbacks=[grpo.ROLLOUTS], loggers=[])


@pytest.mark.slow
def test_grpo_learns_and_resumes_between_two_steps_on_one_batch_under_another_layout(tmp_path):
    flags = "--train.precision fp64 --optimizer.eps 1e-5 --run_dir"
    [whole] = on_ranks(1, count_with_grpo, f"{flags} {tmp_path / 'whole'}")
    on_ranks(1, count_with_grpo, f"{flags} {tmp_path / 'parted'} --train.stop_at_step 35")
    resumed, _ = on_ranks(2, count_with_grpo, f"{flags} {tmp_path / 'parted'} --parallel.pp 2")
    assert resumed["reward"] == whole["reward"] > 0.6
    assert resumed["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-8)
