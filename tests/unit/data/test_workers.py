"""`data.workers`, and iterable sets that keep a state."""

import multiprocessing
import os
import random
import signal
import time

import pytest
import torch

from megaloom.core.checkpoint import extras
from megaloom.core.errors import UserError
from tests.unit.data.raw_text import documents, write
from tests.unit.data.test_loader import KINDS, open_loader, run


class Drawing:
    def __len__(self):
        return 17

    def __getitem__(self, number):
        return torch.tensor([number, random.randrange(99), torch.randint(99, ())])

    def collate_fn(self, samples):
        return torch.stack(samples) + torch.randint(99, ())


class Whose:
    def __getitem__(self, number):
        assert torch.utils.data.get_worker_info() is None  # As without workers.
        return os.getpid()


class Resumable:
    """Five samples an epoch, each of which says its epoch."""

    def __init__(self):
        self.epoch = self.next = 0
        self.made = []

    def set_epoch(self, epoch):
        self.epoch, self.next = epoch, 0

    def state_dict(self):
        return {"next": (self.next,)}

    def load_state_dict(self, state):
        (self.next,) = state["next"]

    def __iter__(self):
        while self.next < 5:
            self.next += 1
            self.made.append(10 * self.epoch + self.next)
            yield self.made[-1]


def as_saved(state):
    packed, files = extras.pack(state)
    return extras.unpack(packed, files[extras.TENSORS_FILE]) if files else packed


@pytest.mark.parametrize("make", [KINDS["stream"], KINDS["iterable"], Drawing, Resumable])
def test_workers_change_no_sample_and_end_with_the_loader(make):
    before = torch.get_rng_state(), multiprocessing.active_children()
    assert run(make(), 2, dp=2, workers=2) == run(make(), 2)
    assert torch.equal(torch.get_rng_state(), before[0]) and multiprocessing.active_children() == before[1]


@pytest.mark.parametrize(("lanes", "micro"), [(1, 2), (6, 2), (6, 6)])
def test_all_workers_work_and_a_lane_stays_with_one(lanes, micro):
    owners, _ = run(Whose(), 4, micro=micro, batch=6, workers=2, lanes=lanes)
    assert len(set(owners) - {os.getpid()}) == 2
    assert lanes == 1 or owners == owners[:6] * 4


def test_a_workers_error_keeps_its_place_and_its_words():
    class Failing:
        def __getitem__(self, number):
            if number == 3:
                raise UserError("a.jsonl, line 4: broken.")
            return number

    with open_loader(Failing(), workers=2) as loader:
        assert next(loader).tolist() == [0, 1]
        with pytest.raises(UserError, match=r"^a\.jsonl, line 4: broken\.$"):
            next(loader)


def test_a_worker_outlives_the_signal_that_asks_a_job_to_save():
    with open_loader(Whose(), workers=1) as loader:
        os.kill(worker := int(next(loader)[0]), signal.SIGTERM)
        assert {int(next(loader)[0]) for _ in range(30)} == {worker}


@pytest.mark.slow
def test_a_stuck_worker_does_not_outlive_the_loader():
    class Stuck:
        def __getitem__(self, number):
            time.sleep(1000 * (number > 1))
            return os.getpid()

    with open_loader(Stuck(), workers=1) as loader:
        pid = int(next(loader)[0])
        [worker] = [child for child in multiprocessing.active_children() if child.pid == pid]
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize("steps", [1, 5], ids=["within an epoch", "at its end"])
def test_an_iterable_set_resumes_through_its_state_and_replays_nothing(steps):
    expected, _ = run(Resumable(), steps + 3, batch=4)
    first, state = run(Resumable(), steps, batch=4)
    second, _ = run(resumed := Resumable(), 3, micro=4, batch=4, state=as_saved(state))
    assert first + second == expected and resumed.made[:12] == second
    del state["iterable"]  # As an earlier release saved it.
    assert run(Resumable(), 3, batch=4, state=state)[0] == second


def test_a_state_that_cannot_be_saved_is_warned_of_and_replayed(capsys):
    class Opaque(Resumable):
        def state_dict(self):
            return {"file": object()}

    assert run(Opaque(), 1)[1] == {"order": "custom", "samples": 12}
    assert "read the data set again" in capsys.readouterr().err


def test_a_streaming_set_of_hugging_face_resumes_under_another_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    files = [write(tmp_path / f"{i}.parquet", documents(10, first=10 * i)) for i in range(3)]

    made = []

    def tokenise(row):
        made.append(int(row["text"][1:].split(".")[0]))
        return {"tokens": made[-1]}

    def stream():
        found = datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
        return found.map(tokenise, remove_columns=["text"])

    first, state = run(stream(), 1, dp=2, workers=1)
    second, state = run(stream(), 2, micro=3, state=as_saved(state))
    assert made[0] == 12
    third, _ = run(stream(), 1, dp=3, workers=1, state=as_saved(state))
    assert first + second + third == [*range(30), *range(18)]
