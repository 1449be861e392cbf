import itertools

import pytest

from megaloom.core.pipeline.actions import (
    Backward,
    Exchange,
    Forward,
    Message,
    Overlapped,
    Schedule,
    passes_in,
)
from megaloom.core.pipeline.partition import balance_layers
from megaloom.core.pipeline.schedules import build_schedule, stage_owners
from megaloom.core.pipeline.simulator import ScheduleError
from tests.support.schedules import check_transfers, simulate


@pytest.mark.parametrize(
    ("name", "chunks", "kinds"),
    [("gpipe", (1, 2, 3), 2), ("1f1b", (1, 2, 3), 2), ("zero_bubble", (1,), 3), ("zbv", (2,), 3)],
)
def test_every_pass_runs_once_with_no_deadlock_under_blocking_sends(name, chunks, kinds):
    for pp, vpp, microbatches, forward_only in itertools.product(
        range(1, 9), chunks, range(1, 18), (False, True)
    ):
        schedule = build_schedule(name, pp, vpp, microbatches, forward_only)
        check_transfers(schedule)
        passes = [action for action in itertools.chain(*schedule.actions) if not isinstance(action, Exchange)]
        # The first stage's backward pass is never split.
        expected = pp * vpp if forward_only else 2 + (pp * vpp - 1) * kinds
        assert len(passes) == len(set(passes)) == expected * microbatches


@pytest.mark.parametrize(("name", "chunks"), [("overlapped_1f1b", (1, 2, 3)), ("dualpipe_v", (2,))])
def test_schedules_with_pairs_run_every_pass_once_with_no_deadlock(name, chunks):
    for pp, vpp, count, forward_only in itertools.product(range(1, 7), chunks, range(1, 16), (False, True)):
        schedule = build_schedule(name, pp, vpp, count, forward_only)
        check_transfers(schedule)
        passes = list(passes_in(*itertools.chain(*schedule.actions)))
        # The buckets need each stage's passes, and their weight gradients, in order.
        for kind, stage in itertools.product(
            [Forward] if forward_only else [Forward, Backward], range(pp * vpp)
        ):
            assert [each.microbatch for each in passes if each == kind(stage, each.microbatch)] == [
                *range(count)
            ]
        for stage in range(pp * vpp * (not forward_only)):
            touches = [
                each.microbatch for each in passes if each.stage == stage and type(each) is not Forward
            ]
            assert sorted(set(touches), key=touches[::-1].index, reverse=True) == [*range(count)]


def test_dualpipe_has_the_papers_bubble_and_memory():
    schedule = build_schedule("dualpipe_v", 8, 2, 32)
    result = simulate(schedule)
    # (stages / 2 - 1) × (F&B + B - 3 W), and the activations of stages + 1 chunks.
    assert result.duration - 6 * 32 == 7 * (3 + 2 - 3)
    assert set(result.peak_activations) == {17}
    assert [sum(isinstance(each, Overlapped) for each in rank) for rank in schedule.actions] == [
        *range(41, 49)
    ]


def test_zero_bubble_schedules_idle_less_within_1f1bs_memory():
    plain, h1, v = (
        simulate(build_schedule(name, 8, vpp, 32))
        for name, vpp in (("1f1b", 1), ("zero_bubble", 1), ("zbv", 2))
    )
    assert h1.duration - 3 * 32 == (plain.duration - 3 * 32) / 3
    assert v.bubble == pytest.approx(7 / 199)
    paired = simulate(build_schedule("dualpipe_v", 8, 2, 32))
    assert (round(paired.bubble, 3), max(paired.peak_activations)) == (0.068, 2 * 8 + 1)
    # A chunk of zbv is half as many layers.
    assert max(h1.peak_activations) == max(v.peak_activations) / 2 == max(plain.peak_activations)


@pytest.mark.parametrize(("name", "vpp"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 4)])
def test_bubbles_are_the_textbook_ones(name, vpp):
    assert simulate(build_schedule(name, 8, vpp, 32)).bubble == pytest.approx(7 / (32 * vpp + 7))


def test_1f1b_holds_one_microbatch_for_each_stage_ahead():
    assert simulate(build_schedule("1f1b", 4, 1, 16)).peak_activations == (4, 3, 2, 1)
    assert simulate(build_schedule("gpipe", 4, 1, 16)).peak_activations == (16,) * 4


def test_the_simulator_finds_two_ranks_that_both_send_first():
    up, down = [Message(0, 1, i) for i in (0, 1)], Message(1, 0, 0)
    first = (Forward(0, 0), Exchange((up[0],)), Forward(0, 1), Exchange((up[1],)), Exchange((), (down,)))
    second = (
        Exchange((), (up[0],)),
        Forward(1, 0),
        Backward(1, 0),
        Exchange((down,)),
        Exchange((), (up[1],)),
    )
    with pytest.raises(ScheduleError, match="Deadlock"):
        check_transfers(Schedule((0, 1), (first, second)))


def test_the_simulator_finds_messages_taken_in_the_wrong_order():
    messages = (Message(0, 1, 0), Message(0, 1, 1))
    ranks = ((Forward(0, 0), Forward(0, 1), Exchange(messages)), (Exchange((), messages[::-1]),))
    with pytest.raises(ScheduleError, match="would take"):
        check_transfers(Schedule((0, 1), ranks))


def test_no_layer_vanishes_and_stages_are_as_even_as_can_be():
    for layers, pp, head in itertools.product((1, 5, 30), (1, 2, 4), (0, 0.4, 2.5)):
        counts = balance_layers(layers, stage_owners("1f1b", pp, 1), 0.1, head)
        assert sum(counts) == layers

        def slowest(counts, head=head):
            return max(n + 0.1 * (i == 0) + head * (i == len(counts) - 1) for i, n in enumerate(counts))

        splits = itertools.product(range(max(layers // pp - 4, 0), layers // pp + 4), repeat=pp)
        assert slowest(counts) == min(slowest(split) for split in splits if sum(split) == layers)
    assert balance_layers(8, stage_owners("1f1b", 2, 1), 0.1, 2.2) == [5, 3]
