import os
import threading

import pytest

from megaloom.core.device import spinning
from tests.support.ranks import on_ranks


def test_a_team_is_held_for_as_long_as_the_machine_is_busy(monkeypatch):
    teams, seen = [], []

    def readings():
        for cores in (2.0, 1.7, 1.0, 1.2, 2.0, 0.5):
            yield cores
            seen.append([not quiet.is_set() for quiet in teams])

    class Thread:
        def __init__(self, args, **_):
            self.start = lambda: teams.extend(args)

    monkeypatch.setattr(spinning, "_free_cores", readings)
    monkeypatch.setattr(threading, "Thread", Thread)
    spinning._watch(2)
    assert seen == [[], [], [True], [True], [False], [False, True]]


def threads_of_a_team():
    class Counting:
        def wait(self):
            self.count = len(os.listdir("/proc/self/task"))

    before = len(os.listdir("/proc/self/task"))
    spinning.hold_sleeping_team(team := Counting())
    return team.count - before + 1


@pytest.mark.skipif(not os.path.exists("/proc/uptime"), reason="needs Linux")
def test_the_team_outnumbers_the_cores():
    assert on_ranks(1, threads_of_a_team)[0] > len(os.sched_getaffinity(0))
