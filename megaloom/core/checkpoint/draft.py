"""Where the ranks write a checkpoint, and the one act that commits it: a rename, or the upload of its index."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megaloom.core import files, settings
from megaloom.core.checkpoint import objects, store
from megaloom.core.checkpoint.index import Index, write_index
from megaloom.core.checkpoint.names import step_name, unfinished_name
from megaloom.core.checkpoint.reader import Checkpoint
from megaloom.core.errors import UserError
from megaloom.core.stores.path import Place, StorePath
from megaloom.core.stores.patience import Patience

_TIDYING_SECONDS = 5


@dataclass(frozen=True)
class LocalDraft:
    folder: Path
    target: Path
    visible_seconds = 120.0  # NFS may show another host's new file only after a minute.

    @property
    def mailbox(self) -> Path:
        """For the ranks' receipts."""
        return self.folder

    def commit(self, index: Index, before: Callable[[], None]) -> None:
        write_index(self.folder, index)
        files.sync(self.folder)
        Checkpoint(self.folder).check_files()
        before()
        if self.target.exists():
            store.set_aside([self.target], "replaced")
        files.rename_durably(self.folder, self.target)
        files.sync(self.target.parent.parent)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class StoreDraft:
    folder: StorePath
    """Already the checkpoint's own."""
    mailbox: StorePath
    """Named for this save alone, so that no receipt of another job's can pass for one of ours."""

    @property
    def visible_seconds(self) -> float:
        """What has been written is visible at once, but an outage may hold a collector up."""
        return 60 * settings.current().slow_work_minutes

    @property
    def target(self) -> StorePath:
        return self.folder

    def commit(self, index: Index, before: Callable[[], None]) -> None:
        before()
        sizes = self.folder.sizes()
        for name, file in index.files.items():
            if sizes.get(name) != file.size:
                raise UserError(f"{self.folder / name} was uploaded, but the store no longer has it whole.")
        write_index(self.folder, index)
        objects.remove(self.mailbox)

    def discard(self) -> None:
        with suppress(UserError):  # The next job tries again.
            patience = Patience(_TIDYING_SECONDS)
            patience.run(objects.remove_if_abandoned, self.folder)
            patience.run(objects.remove, self.mailbox)


Draft = LocalDraft | StoreDraft


def new_draft(folder: Place, step: int) -> Draft:
    """For the first rank."""
    if isinstance(folder, Path):
        draft = LocalDraft(folder / unfinished_name(), folder / step_name(step))
        with files.writing(folder):
            draft.folder.mkdir(parents=True)
        return draft
    target = folder / step_name(step)
    # A job with a fence has cleared the way as it began. So its training need not wait for the store here.
    if folder.fence is None:
        if objects.is_committed(target):
            store.set_aside([target], "replaced")
        objects.remove_if_abandoned(target)
    return StoreDraft(target, folder / unfinished_name())
