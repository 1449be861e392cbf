"""Repositories on the Hugging Face hub. A name stands for one commit throughout a job, and a run's later jobs."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.paths import is_there
from megaloom.core.stores.path import Place

RECORD = "hub.json"
"""In a run's folder: the commit of each name."""

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?")

_kept: dict[str, str] = {}
_opened: dict[str, "Repository"] = {}


class Repository:
    """One commit's files, each fetched into the cache when it is first needed."""

    def __init__(self, name: str, commit: str, files: list[str] | None) -> None:
        self.name, self.commit = name, commit
        self.files = files
        """None if the hub can't be reached and the cache has no list."""
        self._id, self._is_cut_off = split(name)[0], False
        self._lacking: set[str] = set()

    @property
    def folder(self) -> Path:
        from huggingface_hub import constants, file_download

        home = file_download.repo_folder_name(repo_id=self._id, repo_type="model")
        return Path(constants.HF_HUB_CACHE).expanduser().resolve() / home / "snapshots" / self.commit

    def find(self, file: str, required: bool = True) -> Path | None:
        """None if there is no such file. One that isn't `required` may also be out of reach, with a warning."""
        import huggingface_hub.errors

        if file in self._lacking or (self.files is not None and file not in self.files):
            return None
        cached = huggingface_hub.try_to_load_from_cache(self._id, file, revision=self.commit)
        if cached is not None:  # A path, or a note that the hub has no such file.
            return Path(cached) if isinstance(cached, str) else None
        try:
            with self._one_at_a_time(), _quietly(has_bars=file.endswith(".safetensors")):
                options: dict[str, Any] = {"revision": self.commit, "local_files_only": self._is_cut_off}
                return Path(huggingface_hub.hf_hub_download(self._id, file, **options))
        except Exception as error:  # Which network library's errors come through depends on the version.
            is_entry = isinstance(error, huggingface_hub.errors.EntryNotFoundError)
            if self.files is None and is_entry and _status(error) == 404:
                return None
            if not is_entry or _response(error) is not None or (required and self.files is not None):
                raise UserError(
                    f"The Hugging Face hub did not supply {file} of {self.name} {_why(error)}"
                ) from None
        self._is_cut_off = True
        self._lacking.add(file)
        if (required or self.files is not None) and os.environ.get("RANK", "0") == "0":
            note = f"The hub can't be reached and the cache lacks {file}, so {self.name} is read without it."
            print(f"warning: {note}", file=sys.stderr, flush=True)
        return None

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """The library locks only after it has asked the hub. So, ranks that share a cache ask once."""
        from huggingface_hub.utils import WeakFileLock

        home = self.folder.parents[1]
        with ExitStack() as stack:
            with suppress(OSError):  # The cache may be read-only.
                (locks := home.parent / ".locks" / home.name).mkdir(parents=True, exist_ok=True)
                stack.enter_context(WeakFileLock(locks / "megaloom.lock"))
            yield


def is_name(text: str) -> bool:
    """Whether it has the form of `owner/name`, or of `owner/name@revision`."""
    return _NAME.fullmatch(text) is not None


def split(name: str) -> tuple[str, str | None]:
    """The repository, and the branch, tag or commit if one is named."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def open_repository(name: str) -> Repository:
    known, wanted = _opened.get(name), _kept.get(name)
    if known is None or wanted not in (None, known.commit):
        if "torch" in sys.modules:  # A process without it is no rank, and need not wait for the import.
            from megaloom.core.comm.ask_once import ask_once

            commit, files = ask_once(f"hub/{name}/{wanted}", lambda: _resolve(name, wanted))
        else:
            commit, files = _resolve(name, wanted)
        known = _opened[name] = Repository(name, commit, files)
    return known


def commits_of(names: Iterable[str | None]) -> dict[str, str]:
    """Of those that this process has opened or keeps. It asks nobody."""
    known = {name: repository.commit for name, repository in _opened.items()} | _kept
    return {name: known[name] for name in names if name in known}


def keep_commits(run_dir: Place) -> None:
    """From now on, the names that a run has used stand for the commits that it had."""
    path = run_dir / RECORD
    if (isinstance(run_dir, Path) and not os.path.isdir(run_dir)) or not is_there(path):
        return
    try:
        _kept.update({str(name): str(commit) for name, commit in json.loads(path.read_bytes()).items()})
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, AttributeError):
        raise UserError(
            f"{path} is damaged. Remove it, and the run takes the hub's newest commits."
        ) from None


def _resolve(name: str, commit: str | None) -> tuple[str, list[str] | None]:
    import huggingface_hub  # Slow to import, and most runs never need it.

    repository, revision = split(name)
    try:
        # With no files it only finds the commit, in the cache if need be, and notes it there for offline use.
        with _quietly():
            wanted = commit or revision
            folder = huggingface_hub.snapshot_download(repository, revision=wanted, allow_patterns=[])
    except Exception as error:
        place = "" if commit is None else f" at the run's commit {commit}"
        raise UserError(
            f"{name} is no local file or folder, and the Hugging Face hub did not supply it{place} {_why(error)}"
        ) from None
    commit = Path(folder).name
    with suppress(Exception):
        if cached_tree := getattr(huggingface_hub, "get_cached_repo_tree", None):  # Older releases keep none.
            return commit, [file.path for file in cached_tree(repository, revision=commit)]
        return commit, huggingface_hub.list_repo_files(repository, revision=commit)
    return commit, None


@contextmanager
def _quietly(has_bars: bool = False) -> Iterator[None]:
    from huggingface_hub import utils

    with ExitStack() as stack:
        if not has_bars and not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        logger = logging.getLogger("huggingface_hub._snapshot_download")  # It warns that no file matched.
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def _response(error: BaseException | None) -> Any:
    """The hub's answer, if it gave one. The library wraps it in an error about the cache."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _status(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _why(error: BaseException) -> str:
    """The cause in brackets, and a way out."""
    status = _status(error)
    if status is None:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        return f"({cause}). Check the name and the network, or give a local folder."
    said = getattr(error, "server_message", None) or _response(error).headers.get("X-Error-Message") or ""
    cause = " ".join([f"status {status}{':' if said else ''}", *said.split()]).rstrip(".")
    advice = {
        401: "Check the name. A private or gated model needs `hf auth login`, or HF_TOKEN.",
        403: "The account or its token has no access yet: see the model's page on the hub.",
        404: "Check the name and the revision.",
    }.get(status, "Try again later, or set HF_HUB_OFFLINE=1 to use only the cache.")
    return f"({cause}). {advice}"
