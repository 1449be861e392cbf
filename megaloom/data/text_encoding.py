"""Reading and showing text that users wrote."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megaloom.core.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Control characters but for tab and newline, marks that reverse the writing direction, and lone surrogates.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def detect_encoding(head: bytes) -> str:
    """The codec for a file that begins with these bytes: what its byte order mark says, or else UTF-8."""
    return next((name for name, marks in _MARKS.items() if head.startswith(marks)), "utf-8-sig")


@contextmanager
def reading_input(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{printable(path)} cannot be read: {error.strerror or error}.") from error


def read_text(path: Path) -> str:
    """A small file's text, without a byte order mark and with \\n for line ends."""
    with reading_input(path):
        content = path.read_bytes()
    try:
        return content.decode(detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid {error.encoding.upper()}. Save it as UTF-8.") from error


def printable(text: object) -> str:
    """Spell out control characters, so that a terminal shows a user's text instead of obeying it."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))
