"""A corpus in an object store. Each host copies its index, and a rank fetches only the tokens of its samples."""

from pathlib import Path

from megaloom.core import urls
from megaloom.core.errors import UserError
from megaloom.core.stores import s3
from megaloom.core.stores.cache import local_copy, version_of
from megaloom.core.stores.path import StorePath


class StoredPair:
    """It goes on reading the versions that it first saw, or fails."""

    def __init__(self, name: StorePath) -> None:
        prefix = name.url
        if name.suffix in (".bin", ".idx") and not StorePath(f"{prefix}.idx").is_file():
            prefix = prefix[:-4]
        self.bin_path, self.idx_path = StorePath(f"{prefix}.bin"), StorePath(f"{prefix}.idx")
        found = {path: urls.details_of(path.url) for path in (self.bin_path, self.idx_path)}
        self._details = {
            path: details for path, details in found.items() if details and details["type"] == "file"
        }
        if len(missing := list(found.keys() - self._details.keys())) == 1:
            raise UserError(f"{missing[0]} is missing. A corpus needs both its .bin and its .idx file.")
        if missing:
            raise self._absent(name)
        self.sizes = {path: details["size"] for path, details in self._details.items()}
        self._index: Path | None = None

    def local_index(self) -> Path:
        if self._index is None or not self._index.exists():  # Temporary files are cleared away now and then.
            path = self.idx_path
            self._index = local_copy(path.parent, {path.name: self._details[path]}) / path.name
        return self._index

    def read(self, start: int, stop: int) -> bytes:
        """Of the .bin."""
        url, details = self.bin_path.url, self._details[self.bin_path]
        stop = min(stop, self.sizes[self.bin_path])
        if stop <= start:
            return b""
        try:
            if urls.is_s3(url):
                content = s3.read_version(url, start, stop, details["ETag"])
                if len(content) == stop - start:
                    return content
            else:
                content = urls.read_range(url, start, stop)
                if (now := urls.details_of(url)) is not None and version_of(now) == version_of(details):
                    return content
        except (FileExistsError, FileNotFoundError):
            pass
        raise UserError(
            f"{url} was rewritten or removed while it was being read. Put the old pair back, or start again to "
            "read the new one."
        )

    def _absent(self, name: StorePath) -> UserError:
        if name.is_file():
            return UserError(
                f"{name} is not a .bin/.idx corpus. Tokenise it with `megaloom data preprocess`."
            )
        near = [str(path.with_suffix("")) for path in name.glob("*.idx") or name.parent.glob("*.idx")]
        advice = f"Corpora near it: {', '.join(near[:5])}." if near else "Check the path."
        return UserError(f"There is no corpus {name}: {self.bin_path} and its .idx are missing. {advice}")
