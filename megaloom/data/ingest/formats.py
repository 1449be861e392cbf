"""The formats of raw input. Each parser yields texts, and a BadInput in place of a record it cannot use.

A parser raises BadInput when it cannot go on with the file.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megaloom.data.ingest import parquet
from megaloom.data.ingest.files import FORMAT_BY_SUFFIX, BadInput, TextFile, format_suffix
from megaloom.data.text_encoding import printable

Records = Iterator[str | BadInput]
JsonRecords = Iterator[tuple[Any, str] | BadInput]
"""Each value with its place in the file."""

_JSON_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class ReadOptions:
    key: str = "text"
    """The JSON key or Parquet column that holds the text."""
    format: Literal["auto", "json", "text", "parquet"] = "auto"
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What makes one document in plain text."""
    max_document_bytes: int = 256 * 10**6
    skip_bad: bool = False
    size_advice: str = "Raise --max-document-mb."
    key_option: str = "--key"
    """How the user sets `key`."""


def parse(path: str | Path, file: io.BufferedReader, options: ReadOptions) -> Records:
    suffix = format_suffix(path)
    kind = FORMAT_BY_SUFFIX.get(suffix) if options.format == "auto" else options.format
    if kind == "parquet" or (options.format == "auto" and parquet.is_parquet(file)):
        return _parquet(file, options)
    text = open_text(file, options)
    if kind is None and suffix in (".csv", ".tsv"):
        raise BadInput("tables are not read. Convert it to JSONL or Parquet, or pass --format text.")
    if kind != "json" and options.format == "auto" and re.match(r'(\[\s*)?\{\s*"', text.head):
        # JSON is often saved under another name. A .txt counts as JSON only if it has the key too.
        kind = "json" if kind is None or f'"{options.key}"' in text.head else kind
    if kind != "json":
        return _whole_text(text, options) if options.text_unit == "file" else _text_by_lines(text, options)
    records = json_records(text, options)
    return (item if isinstance(item, BadInput) else text_of(*item, options) for item in records)


def open_text(file: io.BufferedReader, options: ReadOptions) -> TextFile:
    # Where damage is skipped, what was read before it stays, and so must be right.
    text = TextFile(file, check_first=options.skip_bad)
    if text.head.count("\0") > max(1, len(text.head) / 10):
        raise BadInput("this is not text, or it is UTF-16 without a byte order mark. Save it as UTF-8.")
    return text


def json_records(text: TextFile, options: ReadOptions) -> JsonRecords:
    return _json_values(text, options) if spans_lines(text) else _json_lines(text, options)


def spans_lines(text: TextFile) -> bool:
    """A .json file may hold JSON lines, as Megatron's do, and the other way round."""
    return bool(re.match(r'\[\s*[{"\]]|\{\s*[\r\n]', text.head))


def _json_lines(file: TextFile, options: ReadOptions) -> JsonRecords:
    for number, line in file.lines(options.max_document_bytes):
        if problem := _check_size_and_encoding(line, number, file, options):
            yield problem
        elif line and not line.isspace():
            try:
                yield json.loads(line), f"line {number}"
            except (ValueError, RecursionError) as error:
                yield broken_json(error, number)


def _json_values(file: TextFile, options: ReadOptions) -> JsonRecords:
    """An array of records, or records that span lines, read one record at a time.

    Not by ijson, which refuses a file with a NaN anywhere, and silently turns a lone surrogate into "?".
    """
    decoder = json.JSONDecoder()
    buffer, position, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_RECORDS.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        if start == len(buffer):
            buffer, position = file.read(), 0
            if not buffer:
                break
        elif buffer[start] == ("]" if in_array else "["):
            position, in_array = start + 1, not in_array
        else:
            try:
                record, position = decoder.raw_decode(buffer, start)
            except (ValueError, RecursionError) as error:
                buffer, position = _extended(buffer, start, line, error, file, options), 0
                continue
            source = buffer[start:position]
            problem = _check_size_and_encoding(source, line, file, options)
            yield problem or (record, f"line {line}")
            line += source.count("\n")
    if in_array:
        raise BadInput("the JSON array is cut off before its closing bracket.", f"line {line}")


def _extended(
    buffer: str, start: int, line: int, error: Exception, file: TextFile, options: ReadOptions
) -> str:
    """The record at `start` with more of the file, if the end of the buffer is what kept it from parsing."""
    if not isinstance(error, json.JSONDecodeError):
        raise broken_json(error, line)
    # An error is placed at the start of an unfinished string, escape, word or number.
    if error.msg.startswith("Unterminated string") or error.pos > len(buffer) - 16:
        held = len(buffer) - start
        if held > options.max_document_bytes:
            raise _too_large(f"line {line}", options)
        # Doubling keeps the time spent parsing a long record again in proportion to its size.
        if more := file.read(max(2**16, min(held, options.max_document_bytes + 1 - held))):
            return buffer[start:] + more
    raise broken_json(error, line + buffer.count("\n", start, error.pos))


def text_of(record: Any, place: str, options: ReadOptions) -> str | BadInput:
    key = options.key
    if isinstance(record, dict):
        if key not in record:
            return BadInput(_missing("key", record, options), place)
        record = record[key]
        if not isinstance(record, str | None):
            kind = _JSON_KINDS[type(record)]
            return BadInput(f"{_quoted(key)} holds {kind}, not text. Check {options.key_option}.", place)
    elif not isinstance(record, str | None):
        return BadInput(f"a record must be an object or a string, not {_JSON_KINDS[type(record)]}.", place)
    try:
        (record or "").encode()
    except UnicodeEncodeError as error:
        half = printable(error.object[error.start])
        return BadInput(f"the text has a lone surrogate, {half}, which is half of a character.", place)
    return record or ""


def _whole_text(file: TextFile, options: ReadOptions) -> Records:
    chunks, size = [], 0
    while chunk := file.read():
        size += len(_encoded(chunk, file.line - chunk.count("\n"), file))
        if size > options.max_document_bytes:
            raise BadInput(f"{_too_large(None, options).cause} Or pass --text-unit paragraph or line.")
        chunks.append(chunk)
    yield _without_outer_blank_lines("".join(chunks))


def _without_outer_blank_lines(text: str) -> str:
    """The first line keeps its indentation, and the last loses only its line end."""
    if not text or text.isspace():
        return ""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    stop = text.find("\n", len(text.rstrip()))
    return text[start:] if stop < 0 else text[start:stop]


def _text_by_lines(file: TextFile, options: ReadOptions) -> Records:
    lines: list[str] = []
    size, first, skipping = 0, 0, False
    for number, line in file.lines(options.max_document_bytes):
        blank = not line or line.isspace()
        if not blank and not skipping:
            first = first if lines else number
            problem = _check_size_and_encoding(line, number, file, options)
            size += 0 if problem else len(line.encode()) + bool(lines)
            if problem or size > options.max_document_bytes:
                yield problem or _too_large(f"line {first}", options)
                skipping = True
            lines.append(line)
        if blank or options.text_unit == "line":
            if lines and not skipping:
                yield "\n".join(lines)
            lines, size, skipping = [], 0, False
    if lines and not skipping:
        yield "\n".join(lines)


def _parquet(file: io.BufferedReader, options: ReadOptions) -> Records:
    rows = parquet.rows(
        file,
        lambda schema: text_column(schema, options),
        lambda batch: batch.column(options.key).cast("large_binary").to_pylist(),
    )
    return (decoded_cell(content or b"", place, options) for content, place in rows)


def text_column(schema: Any, options: ReadOptions) -> list[str]:
    key = options.key
    if key not in schema.names:
        raise BadInput(_missing("column", schema.names, options))
    if schema.names.count(key) > 1:
        raise BadInput(f"several columns are named {_quoted(key)}. Rename all but one.")
    kind = schema.field(key).type
    if not re.match(r"(dictionary<values=)?(large_)?(string|binary|null)", str(kind)):
        raise BadInput(
            f"the column {_quoted(key)} holds {printable(kind)}, not text. Check {options.key_option}."
        )
    return [key]


def decoded_cell(content: bytes, place: str, options: ReadOptions) -> str | BadInput:
    if len(content) > options.max_document_bytes:
        return _too_large(place, options)
    try:
        return content.decode()
    except UnicodeDecodeError:
        return BadInput("the text is not valid UTF-8.", place)


def _encoded(text: str, line: int, file: TextFile) -> bytes:
    """The UTF-8 of text that begins on `line` of a file."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        encoding = file.encoding.removesuffix("-sig").upper()
        raise BadInput(f"not valid {encoding}. Save the file as UTF-8.", f"line {line}") from None


def _check_size_and_encoding(text: str, line: int, file: TextFile, options: ReadOptions) -> BadInput | None:
    try:
        size = len(text if text.isascii() else _encoded(text, line, file))
    except BadInput as problem:
        return problem
    return _too_large(f"line {line}", options) if size > options.max_document_bytes else None


def _too_large(place: str | None, options: ReadOptions) -> BadInput:
    limit = options.max_document_bytes / 10**6
    return BadInput(f"one document is over the limit of {limit:g} MB. {options.size_advice}", place)


def broken_json(error: Exception, line: int) -> BadInput:
    cause = error.msg.removesuffix(" at").removesuffix(" starting") if hasattr(error, "msg") else error
    return BadInput(f"broken JSON ({cause}).", f"line {line}")


def _missing(noun: str, present: Iterable[str], options: ReadOptions) -> str:
    names, key, option = list(present), options.key, options.key_option
    if not names:
        return f"no {_quoted(key)} {noun} (it has none)."
    usual = (key.lower(), "text", "content", "body", "code", "document", "article")
    likely = [name for wanted in usual for name in names if name.lower() == wanted]
    form = "Pass {} {}." if option.startswith("--") else "Set {}={}."
    advice = (
        form.format(option, printable(likely[0])) if likely else f"Name the one with the text in {option}."
    )
    return f"no {_quoted(key)} {noun} (it has {listed(names)}). {advice}"


def listed(names: list[str]) -> str:
    return ", ".join(map(_quoted, names[:12])) + (", ..." if len(names) > 12 else "")


def _quoted(name: str) -> str:
    return printable(json.dumps(name[:60], ensure_ascii=False))
