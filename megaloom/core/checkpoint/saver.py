"""Saves in the background, to a folder or an object store.

Each rank's thread writes its file into a draft and then leaves a receipt. The receipts
reach the first rank's thread, which writes the index and commits. So no thread calls a collective, and a
commit does not wait for training to look in.
"""

import atexit
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megaloom.core import comm, files, settings
from megaloom.core.checkpoint import receipts, store
from megaloom.core.checkpoint.background import in_background
from megaloom.core.checkpoint.buffers import BuffersToSave, layout_of
from megaloom.core.checkpoint.contents import Contents, File, checksum
from megaloom.core.checkpoint.draft import Draft, new_draft
from megaloom.core.checkpoint.extras import pack
from megaloom.core.checkpoint.index import BLOCK_BYTES, WEIGHTS, Index, first_problem
from megaloom.core.checkpoint.names import KEEP
from megaloom.core.checkpoint.optimizer_state import optimizer_name
from megaloom.core.checkpoint.share import Share
from megaloom.core.checkpoint.snapshot import Item, Snapshot
from megaloom.core.checkpoint.source import some_of
from megaloom.core.checkpoint.together import on_every_rank
from megaloom.core.errors import UserError
from megaloom.core.local_model import LocalModel
from megaloom.core.optimizer import DistributedOptimizer
from megaloom.core.paths import checked_place
from megaloom.core.state import ParallelState
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import Patience
from megaloom.core.urls import is_url

_CLOSING_SECONDS = 5


class Saver:
    """Writes checkpoints into `folder`, one at a time. All ranks must make the same calls, except `close`.

    With `keep`, older checkpoints are removed after each commit, except the multiples of `keep_every`.
    `before_commit` runs on the first rank's thread, and stops the commit by raising a UserError. `after_commit`
    runs there too.
    """

    def __init__(
        self,
        folder: str | Place,
        model: LocalModel[Any],
        optimizer: DistributedOptimizer | None,
        state: ParallelState,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[int], None] = lambda step: None,
    ) -> None:
        if keep is not None and keep < 1:
            raise UserError(f"keep={keep} would remove the last good checkpoint. Keep at least 1.")
        is_local = isinstance(folder, Path | str) and not is_url(folder) and os.path.isdir(folder)
        place = Path(str(folder)) if is_local else checked_place(folder, "folder")
        self._folder = place.absolute() if isinstance(place, Path) else place
        self._model, self._optimizer, self._state = model, optimizer, state
        self._keep, self._keep_every = keep, keep_every
        self._before_commit, self._after_commit = before_commit, after_commit
        self._share, self._snapshot = Share(model, optimizer, state.host), Snapshot(state.device)
        self._levels = receipts.levels_of(state.host.size)
        self._draft: Draft | None = None
        self._step = 0
        self._tasks: list[Future[None]] = []
        self._give_up_at = math.inf
        self._patience = Patience()

    def save(
        self,
        step: int,
        *,
        config: Mapping[str, Any] | None = None,
        extras: Mapping[str, Any] | None = None,
        attachments: Mapping[str, bytes] | None = None,
        sound: int | None = None,
    ) -> Place:
        """Copy the state and return. The path that this gives is a checkpoint once the save has been committed.

        `config` must fit JSON, `extras` may also hold tuples, tensors and the like, and `attachments` are
        files by relative path. Of these three, the first rank's are saved. `sound` is as in `remove_old`.
        """
        self.wait()
        host = self._state.host
        if self._optimizer is not None:
            self._optimizer.refresh_masters()
        buffers = BuffersToSave(self._model, self._state)
        notes: dict[str, Any] = {}
        attached = dict(attachments or {})
        items: list[Item] = []

        def prepare() -> Draft | None:
            if host.rank == 0:
                notes["config"] = _json_copy(dict(config or {}))
                notes["extras"], extras_files = pack(extras or {})
                attached.update(extras_files)
            items.extend(self._share.items())
            return new_draft(self._folder, step) if host.rank == 0 else None

        # A save's collectives come before the copy, so no rank waits for another's.
        draft = on_every_rank(prepare, host)[0]
        assert draft is not None
        self._snapshot.take([*items, *buffers.items(host)])
        self._draft, self._step, self._give_up_at = draft, step, math.inf
        self._patience = Patience(
            60 * settings.current().slow_work_minutes, f"Saving step {step} is delayed."
        )
        start = partial(in_background, self._patience.run)
        self._tasks = [start(self._write, draft)]
        for level in range(self._levels - 1):
            if receipts.is_collector(host.rank, level):
                self._tasks.append(start(self._relay, draft, level))
        if host.rank == 0:
            self._tasks.append(start(self._commit, draft, notes, attached, sound))
        atexit.register(self.close)
        return draft.target

    @property
    def has_failed(self) -> bool:
        """Whether this rank already knows that `wait` will raise."""
        return any(task.done() and task.exception() for task in self._tasks)

    @property
    def is_delayed(self) -> bool:
        """Whether this rank's part of a save is still under way, and has met an outage."""
        return self._patience.has_warned and not all(task.done() for task in self._tasks)

    def wait(self) -> None:
        """Return once the save in flight is committed. If it failed on any rank, raise on all."""
        if self._draft is None:
            return
        host, draft = self._state.host, self._draft
        try:
            # From the leaves up, so that a failure is named before those above it tire of waiting.
            for task in range(1 + self._levels):
                on_every_rank(partial(self._outcome, task), host)
                self._give_up_at = time.monotonic() + draft.visible_seconds
        except UserError:
            self._give_up_at = self._patience.ends_at = 0
            wait(self._tasks)
            if host.rank == 0:
                draft.discard()
            comm.barrier(host)  # The first rank to raise may end the job, and the disk may need the room.
            self._forget()
            raise
        self._forget()

    def close(self) -> None:
        """For a job that ends without `wait`: give the save its chance, with no collective and no error."""
        self._patience.ends_at = time.monotonic() + settings.current().store_retry_seconds
        wait(self._tasks[:1])
        self._give_up_at = time.monotonic() + _CLOSING_SECONDS
        wait(self._tasks)
        self._forget()

    def _forget(self) -> None:
        self._draft, self._tasks = None, []
        atexit.unregister(self.close)

    def _outcome(self, task: int) -> None:
        if task < len(self._tasks) and (error := self._tasks[task].exception()) is not None:
            cause = error if isinstance(error, UserError) else f"{error!r}."
            raise UserError(
                f"Saving step {self._step} failed on rank {self._state.host.rank}: {cause} "
                "The last good checkpoint is untouched."
            ) from error

    def _write(self, draft: Draft) -> None:
        path = draft.folder / f"rank_{self._state.host.rank:05d}.safetensors"
        with files.writing(path):
            receipts.leave(self._snapshot.write(path), draft.mailbox, self._state.host.rank, 0)

    def _collect(self, draft: Draft, level: int) -> Contents:
        self._tasks[level].result()
        rank, ranks = self._state.host.rank, self._state.host.size
        return receipts.collect(
            draft.mailbox, rank, ranks, level, lambda: time.monotonic() > self._give_up_at
        )

    def _relay(self, draft: Draft, level: int) -> None:
        with files.writing(draft.folder):
            contents = self._collect(draft, level)
            receipts.pass_on(contents, draft.folder, self._state.host.rank, level, draft.mailbox)

    def _commit(
        self, draft: Draft, notes: dict[str, Any], attachments: dict[str, bytes], sound: int | None
    ) -> None:
        step = self._step
        with files.writing(self._folder):
            parts = [self._collect(draft, self._levels - 1), _attach(draft.folder, attachments)]
            index = self._index(Contents.merged(parts), notes)
            if store.is_milestone(step, self._keep_every):
                (draft.folder / KEEP).touch()
            draft.commit(index, self._before_commit)
            if self._patience.has_warned:
                print(f"{self._folder} answers again, and step {step} is saved.", flush=True)
            self._after_commit(step)
            if self._keep is not None:
                store.remove_old(self._folder, step, self._keep, self._keep_every, sound)

    def _index(self, contents: Contents, notes: dict[str, Any]) -> Index:
        """Refuses to describe anything less than the whole model."""
        needed = [name for name, spec in self._model.specs.items() if math.prod(spec.shape)]
        if missing := [name for name in needed if name not in contents.tensors.get(WEIGHTS, {})]:
            raise UserError(
                f"No rank holds {some_of(missing)}. Was it unfrozen after the optimizer was built?"
            )
        try:
            return Index(
                step=self._step,
                layout=layout_of(self._state),
                optimizer=optimizer_name(self._optimizer),
                block_bytes=BLOCK_BYTES,
                files=contents.files,
                tensors=contents.tensors,
                **notes,
            )
        except ValidationError as invalid:
            raise UserError(f"The ranks' shares don't fit together: {first_problem(invalid)}.") from None


def _attach(draft: Place, attachments: dict[str, bytes]) -> Contents:
    contents = Contents()
    for name, content in attachments.items():
        path = files.inside(draft, name)
        if isinstance(path, StorePath):
            path.upload(content)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_durably(path, content)
            files.sync(path.parent)
        contents.files[name] = File(size=len(content), head=len(content), crc32=checksum(content))
    return contents


def _json_copy(values: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(values))
    except (TypeError, ValueError) as error:
        raise UserError(f"A checkpoint's config must fit JSON: {error}.") from None
