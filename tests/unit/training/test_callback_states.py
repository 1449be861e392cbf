"""What a callback keeps in checkpoints."""

import math
import os

import pytest
import torch

from megaloom import Callback, Config, UserError, pretrain
from megaloom.core.checkpoint import open_checkpoint
from tests.support.commands import write_config
from tests.support.ranks import on_ranks
from tests.unit.checkpoint.helpers import assert_identical
from tests.unit.stores.helpers import job, state_of
from tests.unit.training.test_rollback import Poison


@pytest.fixture
def config(tmp_path):
    train = {"steps": 3, "global_batch_size": 2, "micro_batch_size": 1}
    return Config.load(write_config(tmp_path, model={"num_layers": 1, "dropout": 0.1}, train=train))


class Keeper(Callback):
    def __init__(self, **state):
        self.state = state

    def on_start(self, run):
        self.at_start = dict(self.state)

    def after_step(self, run):
        self.state["steps"] = self.state.get("steps", 0) + 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Other(Keeper):
    pass


def test_states_come_back_as_they_were_and_change_no_bit(config):
    plain = {"best": math.inf, "seen": {"a", "b"}, "by_step": {1: (2, None)}}
    tensor = torch.arange(6).bfloat16().view(2, 3).t()
    job(config, 1, Keeper(**plain), Keeper(tensor=tensor))
    job(config, None, first := Keeper(), second := Keeper())
    assert first.at_start == plain | {"steps": 1} and first.state["steps"] == 3
    assert_identical({"": second.state["tensor"]}, {"": tensor})
    job(bare := config.updated(run_dir=config.run_dir.with_name("bare")))
    assert_identical(state_of(config.run_dir), state_of(bare.run_dir))
    assert "callbacks" not in open_checkpoint(bare.run_dir).extras


def test_a_changed_list_is_matched_by_class(config, capsys):
    job(config, 1, Keeper(mine=1), Poison())
    with pytest.raises(UserError, match="2 callbacks of the class Keeper"):
        job(config, 2, Keeper(), Keeper())
    job(config, 2, other := Other(), keeper := Keeper())
    assert (other.at_start, keeper.at_start) == ({}, {"mine": 1, "steps": 1})
    warnings = capsys.readouterr().err
    assert "has no callback Poison" in warnings and "no state of the callback Other" in warnings


@pytest.mark.slow
def test_a_new_runs_copy_of_a_checkpoint_has_the_states(config):
    job(config, 1, Keeper())
    other = config.updated(
        run_dir=config.run_dir.with_name("other"), checkpoint={"resume_from": config.run_dir}
    )
    for stop in (1, None):
        job(other, stop, keeper := Keeper())
        assert keeper.at_start == {"steps": 1}


@pytest.mark.slow
def test_a_callback_that_joined_later_rolls_back_to_how_it_began(config):
    config = config.updated(train={"steps": 8, "max_skipped_steps": 2, "rollback": {"skip_steps": 1}})
    job(config, 2)
    job(config, None, keeper := Keeper(), Poison(4))
    assert keeper.state == {"steps": 3}


def test_a_state_that_cannot_be_stored_is_named_and_costs_no_checkpoint(config, capsys):
    class Half(Callback):
        def state_dict(self):
            return {}

    class Later(Keeper):
        def after_step(self, run):
            self.state["file"] = object()

    with pytest.raises(UserError, match=r"Half has state_dict\(\) but no load_state_dict"):
        job(config, None, Half())
    with pytest.raises(UserError, match=r"Keeper.state_dict\(\)\['call'\] is a builtin_function"):
        job(config, None, keeper := Keeper(call=print))
    assert "steps" not in keeper.state
    with pytest.raises(UserError, match="Step 2 is saved without that callback's state"):
        job(config, 2, Later(), Other())
    assert open_checkpoint(config.run_dir).extras["callbacks"] == {"Other": {"states": [{"steps": 2}]}}
    pretrain(config, loggers=[Keeper()])
    assert "logger Keeper is not saved" in capsys.readouterr().err


def save_and_resume(config, differs):
    rank = int(os.environ["RANK"])
    only_first = [Other(first=True)] * (rank == 0)
    job(config, 1, Keeper(value=torch.tensor(rank if differs else 7), names=set("abcdef")), *only_first)
    job(config, 2, keeper := Keeper(), *only_first)
    return keeper.at_start["value"].item()


@pytest.mark.slow
def test_equal_states_move_to_any_layout(config):
    assert on_ranks(2, save_and_resume, config.updated(parallel={"tp": 2}), False) == [7, 7]
    job(config, None, keeper := Keeper(), other := Other())
    assert keeper.state["value"] == 7 and other.state == {"first": True, "steps": 3}


@pytest.mark.slow
def test_states_that_differ_stay_with_their_ranks(config):
    assert on_ranks(2, save_and_resume, config, True) == [0, 1]
    with pytest.raises(UserError, match="Keeper differs between the ranks"):
        job(config, None, Keeper())
    job(config)
