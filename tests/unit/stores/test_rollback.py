"""`train.rollback` with the checkpoints in an object store."""

import shutil

import pytest

from megaloom.core.paths import place_of
from megaloom.tools.report.runs import read_runs
from megaloom.training.run.mirror import local_records
from tests.unit.training import test_rollback as rollback


@pytest.mark.slow
@pytest.mark.parametrize("where", ["before the metrics", "after the record"])
def test_a_host_that_has_never_seen_the_run_keeps_to_the_decision(config, where, monkeypatch):
    config = config.updated(train={"steps": 24, "rollback": {"skip_steps": 2}}, checkpoint={"interval": 5})
    rollback.kill_in_the_rollback(config, *rollback.KILLS[where], monkeypatch)
    shutil.rmtree(config.run_dir)
    rollback.job(config, poison := rollback.Poison(9, factor=30))
    assert bool(poison.returns) == (where != "after the record")
    rollback.assert_as_told(config, "8-19")
    (run,) = read_runs([local_records(place_of(config.checkpoint.dir))])
    assert [record.skip_data for record in run.rollbacks] == ["8-19"]
