import bz2
import codecs
import gzip
import io
import json
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from megaloom.core.errors import UserError
from megaloom.data.ingest.documents import Documents
from megaloom.data.ingest.formats import ReadOptions

TEXTS = ["First.\nTwo lines.", "Café\u2028naïve \x85 😀", ' ], {"text": "\\']
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES) + "\n"
GOOD = b'{"text": "good"}\n'

SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines-around": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd-frames": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}
LAYOUTS = {
    "a.jsonl": JSONL,
    "blank lines é.JSONL": "\n \n".join(LINES),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
}


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content)
        documents = Documents([tmp_path / name], ReadOptions(**options))
        return list(documents), documents

    return read


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(read, saving):
    for name, text in LAYOUTS.items():
        assert read(name, SAVINGS[saving](text))[0] == TEXTS, name
    plain = SAVINGS[saving]("  One\u2028é\ntwo\n \n\nthree\n")
    assert read("a.txt", plain)[0] == ["  One\u2028é\ntwo\n \n\nthree"]
    assert read("a.txt", plain, text_unit="paragraph")[0] == ["  One\u2028é\ntwo", "three"]
    assert read("a.txt", plain, text_unit="line")[0] == ["  One\u2028é", "two", "three"]


def test_files_joined_with_their_byte_order_marks(read):
    assert read("a.jsonl", 2 * JSONL.encode("utf-8-sig"))[0] == 2 * TEXTS


def test_an_array_is_read_across_buffers_whatever_lies_on_their_edge(read):
    record = {"n": [-1.5e-10, True, None], "text": "a\n😀"}
    for padding in range(2**16 - 80, 2**16 - 10):
        content = json.dumps([{"text": "x" * padding}, record]).encode()
        assert read("a.json", content)[0] == ["x" * padding, record["text"]]
    assert read("a.json", json.dumps(["é" * 300_000]).encode())[0] == ["é" * 300_000]


@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_parquet(read, kind):
    column = pyarrow.array([*TEXTS, None])
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    texts, documents = read("part-0", parquet(id=range(4), body=column), key="body")
    assert (texts, documents.empty) == (TEXTS, 1)


def test_empty_and_null_texts_are_skipped_and_counted(read):
    texts, documents = read("a.jsonl", b'{"text": ""}\n\n{"text": null}\n' + GOOD)
    assert (texts, documents.empty, documents.bad) == (["good"], 2, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1, "content": "x"}', r'no "text" key \(it has "id", "content"\)\. Pass --key content\.'),
        (b'{"\\u001b[2J\\u009b": 1}', r'no "text" key \(it has "\\u001b\[2J\\x9b"\)'),
        (b'{"text": 5}', '"text" holds a number'),
        (b"[1, 2]", "a record must be an object or a string, not a list"),
        (b'{"text": "cut', r"broken JSON \(Unterminated string\)"),
        (b"[" * 5000, "broken JSON"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud83d"}', r"the text has a lone surrogate, \\ud83d"),
        (b'{"text": "' + b"x" * 200_000 + b'"}', "one document is over the limit of 0.01 MB"),
        (b'{"text": "' + "é".encode() * 6000 + b'"}', "one document is over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_stops_with_its_place_and_cause_or_is_skipped(read, line, cause):
    content = GOOD + b"\n" + line + b"\n" + GOOD
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: {cause}"):
        read("a.jsonl", content, max_document_bytes=10_000)
    texts, documents = read("a.jsonl", content, max_document_bytes=10_000, skip_bad=True)
    assert (texts, documents.bad) == (["good", "good"], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"id":\n1}]', 'line 3: no "text" key'),
        ("a.json", b'[\n{"text": "a"},\n{"id":\n oops}]', "line 4: broken JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "line 3: the JSON array is cut off"),
        ("a.json", b'[\n{"text": "\xff"}]', "line 2: not valid UTF-8"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: not valid UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
        ("a.txt", "no mark".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a.csv", b"id,text\n1,a\n", "tables are not read"),
        ("a.jsonl", b"", "holds no text"),
        ("a.parquet", parquet(content=["a"]), r'no "text" column \(it has "content"\)\. Pass --key content'),
        ("a.parquet", parquet(text=[1]), 'column "text" holds int64'),
        ("a.parquet", parquet(text=[b"a", b"\xff"]), "row 2: the text is not valid UTF-8"),
        ("a.parquet", parquet(text=TEXTS)[:-20], "Parquet file is cut off or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_stops_with_its_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, lzma.compress])
@pytest.mark.parametrize("name", ["lines.jsonl", "array.json"])
def test_a_cut_off_archive_is_noticed_and_what_came_before_can_be_kept(read, compress, name):
    texts = [f"{number} {number**7}" for number in range(8000)]
    lines = [json.dumps({"text": text}) for text in texts]
    content = ("\n".join(lines) if name == "lines.jsonl" else "[" + ",\n".join(lines) + "]").encode()
    packed = compress(content)
    cut = packed[: len(packed) * 3 // 4]
    kept, documents = read(name, cut, skip_bad=True)
    assert (kept, documents.bad) == (texts[: len(kept)], 1)
    with pytest.raises(UserError, match=f"line {len(kept) + 1}: the archive is cut off"):
        read(name, cut)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.txt", "")])
def test_a_huge_document_is_refused_without_being_read(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * 2_000_000)
    os.truncate(tmp_path / name, 2**40)
    with pytest.raises(UserError, match=r"over the limit of 1 MB\. Raise --max-document-mb"):
        list(Documents([tmp_path / name], ReadOptions(max_document_bytes=10**6)))


def test_a_bad_paragraph_is_left_out_whole(read):
    content = b"a\nb\n\nc\n\xff\nd\n\n" + b"long\n" * 9 + b"\ne"
    texts, documents = read("a.txt", content, text_unit="paragraph", skip_bad=True, max_document_bytes=20)
    assert (texts, documents.bad) == (["a\nb", "e"], 2)


def test_folders_and_globs_give_each_file_once_in_order_of_name(tmp_path):
    for name in ["b[1].txt", "a/z.txt.gz", "a/y.txt", "README.md", ".cache/x.txt", "._b.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")

    documents = Documents([tmp_path], ReadOptions())
    assert list(documents) == ["a/y.txt", "a/z.txt.gz", "b[1].txt"]
    assert documents.passed_over == [str(tmp_path / "README.md")]
    inputs = [tmp_path / "b[1].txt", tmp_path / "*.md", tmp_path / "*" / "y*", tmp_path]
    assert list(Documents(inputs, ReadOptions())) == ["b[1].txt", "README.md", "a/y.txt", "a/z.txt.gz"]
    with pytest.raises(UserError, match="No file or folder matches"):
        Documents([tmp_path, tmp_path / "*.jsonl"], ReadOptions())
