import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
import torch

from megaloom.core.errors import UserError
from megaloom.data.loader import TrainLoader
from megaloom.data.reading import collate, evaluation_batches
from tests.unit.data.helpers import FIXTURES, build


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def open_loader(dataset, rank=0, dp=1, micro=2, batch=2, **options):
    sizes = {"micro_batch_size": micro, "global_batch_size": batch}
    return closing(TrainLoader(dataset, dp_rank=rank, dp_size=dp, **sizes, **options))


def run(dataset, steps, dp=1, micro=2, batch=12, **options):
    """The samples that all ranks consume, in global order, and their common state."""
    with ExitStack() as stack:
        ranks = [stack.enter_context(open_loader(dataset, r, dp, micro, batch, **options)) for r in range(dp)]
        batches = [next(rank) for _ in range(steps * batch // (dp * micro)) for rank in ranks]
        state, *others = (rank.state_dict() for rank in ranks)
    assert all(other == state for other in others)
    return torch.cat([b["tokens"] if isinstance(b, dict) else b for b in batches]).tolist(), state


KINDS = {
    "stream": lambda: build([FIXTURES / "web", FIXTURES / "books"]).train,
    "megatron": lambda: build(FIXTURES / "web", order="megatron", counts=(48, 0, 0)).train,
    "map-style": lambda: list(range(17)),
    "iterable": lambda: Counting(17),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_samples_depend_on_neither_the_layout_nor_a_resume(kind):
    expected = run(KINDS[kind](), 4)
    assert run(KINDS[kind](), 4, dp=3, micro=2) == expected
    first, state = run(KINDS[kind](), 1, dp=2, micro=3)
    second, state = run(KINDS[kind](), 3, dp=4, micro=1, batch=4, state=state)
    third, state = run(KINDS[kind](), 1, dp=1, micro=8, batch=24, state=state)
    assert (first + second + third, state) == expected


def test_a_map_style_data_set_is_shuffled_afresh_each_epoch_without_torchs_generator():
    before = torch.get_rng_state()
    samples, _ = run(list(range(12)), 2)
    assert sorted(samples[:12]) == sorted(samples[12:]) == list(range(12))
    assert samples[:12] != samples[12:]
    assert run(list(range(12)), 2, seed=1)[0] != samples
    assert torch.equal(torch.get_rng_state(), before)


def test_a_map_style_data_set_without_a_length_is_read_in_order():
    class Doubles:
        def __getitem__(self, number):
            return 2 * number

    assert run(Doubles(), 1, dp=2)[0] == list(range(0, 24, 2))


def test_reading_runs_ahead_on_another_thread_and_the_state_does_not():
    threads, ahead = set(), threading.Event()

    class Watched:
        def __getitem__(self, number):
            threads.add(threading.current_thread())
            if number == 5:
                ahead.set()
            return number

    with open_loader(Watched()) as loader:
        next(loader)
        assert ahead.wait(30)
        assert loader.state_dict()["samples"] == 2
    (thread,) = threads
    assert thread is not threading.current_thread()
    assert not thread.is_alive()


def test_an_error_reaches_the_consumer_after_the_batches_before_it():
    def failing():
        yield from range(2)
        raise KeyError("lost")

    with open_loader(failing()) as loader:
        assert next(loader).tolist() == [0, 1]
        for _ in range(2):
            with pytest.raises(KeyError, match="lost"):
                next(loader)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [([], "is empty"), (Counting(0), "after 0 samples"), (iter([1]), "after 1 sample")],
)
def test_data_that_runs_out_is_reported(dataset, message):
    with open_loader(dataset) as loader, pytest.raises(UserError, match=message):
        next(loader)


def test_a_held_out_set_without_a_length_is_refused():
    with pytest.raises(UserError, match="StreamSamples has no __len__"):
        next(evaluation_batches(KINDS["stream"](), dp_rank=0, dp_size=1, micro_batch_size=1, limit=2))


def test_skipped_samples_count_as_consumed():
    with open_loader(Counting(17), rank=1, dp=2, batch=4) as loader:
        loader.skip(8)
        assert next(loader).tolist() == [10, 11]
        assert loader.state_dict()["samples"] == 12


def test_a_resume_in_another_order_is_refused():
    _, state = run(KINDS["megatron"](), 1)
    with pytest.raises(UserError, match="in megatron order and cannot go on in stream order"):
        run(KINDS["stream"](), 1, state=state)


def test_samples_that_cannot_be_stacked_need_a_collate_fn():
    @dataclass
    class Pair:
        number: int

    class Pairs(list):
        def collate_fn(self, samples):
            return Pair([sample.number for sample in samples])

    with open_loader(Pairs([Pair(7)])) as loader:
        assert next(loader) == Pair([7, 7])
    with open_loader([Pair(7)]) as loader, pytest.raises(UserError, match="collate_fn"):
        next(loader)


def test_a_batch_of_packed_documents_gets_their_bounds():
    rows = [[0, 0, 1, 2], [0, 0, 0, 0], [0, 0, 0, 1]]
    bounds = collate(None, [{"document_ids": torch.tensor(row)} for row in rows])["cu_seqlens"]
    assert bounds.tolist() == [0, 2, 3, 4, 8, 11, 12]
    assert bounds.dtype == torch.int32


@pytest.mark.parametrize("make", [range, Counting])
@pytest.mark.parametrize(
    ("size", "dp", "micro", "limit"),
    [(5, 2, 1, None), (1, 2, 1, None), (7, 3, 2, 99), (9, 2, 2, 5), (0, 2, 2, 4)],
)
def test_evaluation_counts_each_sample_once_and_ranks_finish_together(make, size, dp, micro, limit):
    ranks = [
        list(evaluation_batches(make(size), dp_rank=rank, dp_size=dp, micro_batch_size=micro, limit=limit))
        for rank in range(dp)
    ]
    items = [item for turn in zip(*ranks, strict=True) for item in turn]
    assert [sample for batch, real in items if real for sample in batch.tolist()] == list(range(size))[:limit]
    assert all(1 <= len(batch) <= micro for batch, _ in items)
