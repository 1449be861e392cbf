"""Parquet files through pyarrow, with their damage named."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.ingest.files import BadInput
from megaloom.data.text_encoding import printable


def is_parquet(file: io.BufferedReader) -> bool:
    return bool(re.match(rb"PAR1[\x15\x19]", file.peek(5)))


def open_table(file: io.BufferedReader) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"{printable(file.name)} needs pyarrow: pip install pyarrow") from error
    if not file.seekable():
        raise UserError(f"{printable(file.name)}: Parquet can't be read from a pipe. Save it in a file.")
    with naming_damage(lambda: 0):
        # Without a buffer size, a whole row group would be read at once.
        return pyarrow.parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )


def rows(
    file: io.BufferedReader, columns: Callable[[Any], list[str]], values: Callable[[Any], list[Any]]
) -> Iterator[tuple[Any, str]]:
    """Each row with its place. `columns` chooses from the schema, and `values` converts a batch."""
    table, row = open_table(file), 0
    with naming_damage(lambda: row):
        for batch in table.iter_batches(256, columns=columns(table.schema_arrow), use_threads=False):
            for value in values(batch):
                row += 1
                yield value, f"row {row}"
        require_rows(row, table.metadata.num_rows)


def require_rows(found: int, expected: int) -> None:
    """pyarrow passes over a page whose type it doesn't know."""
    if found != expected:
        raise OSError(f"it gave {found:,} of its {expected:,} rows")


@contextmanager
def naming_damage(rows_read: Callable[[], int]) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        # pyarrow reports damage as an OSError too, but only the system's have a number.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        cause = f"the Parquet file is cut off or damaged ({printable(error).strip()})."
        raise BadInput(cause, f"row {rows_read() + 1}" if rows_read() else None) from error
