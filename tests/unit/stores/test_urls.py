"""What a store's failures are taken for, and what may be said about them."""

import functools
import http.server
import os
import socket
import sys
import threading

import fsspec
import pytest

from megaloom import Config, UserError
from megaloom.core import urls
from megaloom.core.stores import s3
from megaloom.core.stores.path import Fence, StorePath
from megaloom.core.stores.patience import Unreachable
from megaloom.data.ingest.stored import find_stored
from tests.support import proxy as faults
from tests.support.s3 import aim_at, client
from tests.unit.stores.helpers import each_fails_once, keys_in, open_uploads


def test_names_folders_and_globs_match_what_fsspec_finds(proxy):
    names = ["a.txt", "x/a.txt", "x/b.json", "x/y/c.txt", "xy/d.txt"]
    client().pipe({f"{proxy.bucket}/{name}": b"1" for name in names})
    for pattern in ("*.txt", "x*/?.txt", "**/*.txt", "x/**", "x/**/[ab].*", "*/*/*", "z/*", "x/a.txt", "z"):
        found = [f"s3://{n}" for n in client().glob(f"{proxy.bucket}/{pattern}") if "." in n]
        matches = urls.matching(f"{proxy.bucket}/{pattern}")
        assert [url for url, details in matches.items() if not urls.is_folder(details)] == found, pattern
    client().pipe(hidden := f"{proxy.bucket}/x/.claims/1", b"1")  # Checkpoints need these.
    below = sorted(urls.files_below(f"{proxy.bucket}/x"))
    assert below == [hidden, *(f"{proxy.bucket}/{name}" for name in names[1:4])]


@pytest.mark.parametrize("fault", [faults.THROTTLE, pytest.param(faults.CUT_REQUEST, marks=pytest.mark.slow)])
def test_an_outage_never_passes_for_absence(proxy, impatient, fault):
    client().pipe({f"{proxy.bucket}/data/{name}/a.txt": b"1" for name in "xy"})
    folder = StorePath(f"{proxy.bucket}/data/y")
    proxy.rule = lambda request: fault if "data/y" in request.path else None
    whole = functools.partial(urls.matching, f"{proxy.bucket}/data/*/*.txt")
    for look in (folder.exists, folder.is_dir, (folder / "a.txt").is_file, folder.iterdir, whole):
        with pytest.raises(Unreachable, match=r"data/y.* can't be reached"):
            look()


def test_a_missing_bucket_is_no_empty_folder(proxy):
    for look in (urls.matching, urls.children_of, urls.details_of, lambda url: urls.matching(f"{url}/*")):
        with pytest.raises(UserError, match=r"The bucket of .* does not exist"):
            look("s3://no-such-bucket/run")


def test_a_web_server_that_is_down_has_not_lost_its_files(tmp_path, impatient, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.txt").write_text("abc")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}"
        assert [file.size for file in find_stored([f"{home}/*.txt"])[0]] == [3]
        assert urls.matching(f"{home}/b.txt") == {}
        server.shutdown()
    with pytest.raises(Unreachable):
        urls.matching(f"{home}/a.txt")


@pytest.mark.parametrize(
    "fault", [faults.LOSE_ANSWER, pytest.param(faults.CUT_REQUEST, marks=pytest.mark.slow)]
)
def test_each_part_of_an_upload_is_tried_again_by_itself(proxy, monkeypatch, fault):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)
    chunks = [os.urandom(size) for size in (10, 5 * 2**20, 0, 77)]
    path, proxy.rule = StorePath(f"{proxy.bucket}/big"), each_fails_once([fault, faults.SERVER_ERROR, fault])
    assert path.create(*chunks)
    assert sum("partNumber" in request.path for request, _ in proxy.sent) <= 3
    proxy.reset()
    assert not path.create(*chunks[::-1]) and not path.create(b"small")
    path.copy_to(path.with_name("copy"), sum(map(len, chunks)))
    assert client().cat(path.url) == client().cat(f"{proxy.bucket}/copy") == b"".join(chunks)
    StorePath(proxy.bucket).abort_uploads(lambda name: True)
    assert not open_uploads(proxy.bucket)


def test_a_reader_gets_its_range_through_faults_and_notices_a_shorter_file(proxy):
    client().pipe(url := f"{proxy.bucket}/a", content := os.urandom(50_000))
    kinds = iter([*faults.PASSING_FAULTS, None])
    proxy.rule = lambda request: next(kinds, None)
    reader = urls.RangeReader(url, len(content))
    reader.seek(-30_000, os.SEEK_END)
    assert reader.read() == content[-30_000:] and reader.read() == b""
    with pytest.raises(UserError, match="has 50,000 bytes"):
        urls.read_range(url, 0, 50_001)


def test_a_try_that_comes_after_the_fence_is_lost_changes_nothing(proxy):
    claims = f"{proxy.bucket}/claims"
    client().pipe({f"{claims}/1": b"", f"{proxy.bucket}/a": b"new"})
    path = StorePath(f"{proxy.bucket}/a", Fence(claims, "1"))

    def taken_over_meanwhile(request):
        if request.method in ("PUT", "DELETE") and request.path.endswith("/a"):
            client().pipe(f"{claims}/2", b"")
            return faults.THROTTLE

    proxy.rule = taken_over_meanwhile
    for change in (lambda: path.write_bytes(b"old"), lambda: path.upload(b"old"), lambda: path.unlink(True)):
        with pytest.raises(UserError, match="Another job has taken over"):
            change()
        client().rm_file(f"{claims}/2")
    assert client().cat(path.url) == b"new" and keys_in(proxy.bucket) == ["a", "claims/1"]


def test_other_kinds_of_store_take_the_same_calls(monkeypatch, tmp_path):
    monkeypatch.setattr(s3, "PART_BYTES", 4)
    folder = StorePath(f"memory://{tmp_path.name}")
    assert (folder / "a").create(b"abc") and not (folder / "a").create(b"xyz")
    (folder / "a").upload(b"01234", b"56789")
    (folder / "a").copy_to(folder / "b/c", 10)
    assert folder.sizes() == {"a": 10, "b/c": 10} and (folder / "b/c").read_bytes() == b"0123456789"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_a_refusal_is_not_tried_again_and_quotes_no_key(proxy):
    asked = []
    proxy.rule = lambda request: asked.append(request) or faults.DENY
    with pytest.raises(UserError, match=r"refuses access .*AWS_ACCESS_KEY_ID") as refusal:
        urls.children_of(f"{proxy.bucket}/run")
    assert len(asked) == 1 and "dummy" not in str(refusal.value)


@pytest.mark.slow
def test_missing_credentials_are_named(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        aim_at(f"http://127.0.0.1:{closed.getsockname()[1]}", monkeypatch)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("BOTO_CONFIG", os.devnull)
        with pytest.raises(UserError, match="needs credentials"):
            urls.details_of("s3://bucket/run")


@pytest.mark.parametrize(
    "url",
    ["s3://id:hunter2@bucket/run", "s3://id:hunter2/x@bucket/run", "s3://bucket/run?X-Amz-Signature=hunter2"],
)
def test_credentials_in_a_url_are_refused_unquoted(url, proxy):
    resolved = Config.from_dict({"model": {"vocab_size": 8}}).model_dump(mode="json")["model"]
    for use in (
        lambda: Config.from_dict({"run_dir": url}),
        lambda: Config.from_dict({"checkpoint": {"dir": url}}),
        lambda: Config.from_dict({"checkpoint": {"resume_from": url}}),
        lambda: Config.from_dict({"model": resolved | {"init_from": url}}),
        lambda: urls.matching(url),
    ):
        with pytest.raises(UserError, match="has credentials in its URL") as refusal:
            use()
        assert "hunter2" not in str(refusal.value)


def test_names_that_only_look_like_credentials_pass():
    for url in ("hf://datasets/a/b@main/x", "abfs://container@account/x", "http://127.0.0.1:80/a@b", "a:b@c"):
        assert urls.refuse_secrets(url, "key") == url


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("s3:///run", "as if a variable was not set"),
        ("s3://bucket/../run", "dotted part"),
        ("s3://bucket/$JOB", "variables are not expanded"),
        ("memory://run", "does not write to"),
    ],
)
def test_a_url_that_cannot_keep_checkpoints_is_refused(url, problem):
    with pytest.raises(UserError, match=problem):
        Config.from_dict({"checkpoint": {"dir": url}})


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match=r"extra \[gcs\]"):
        urls.open_store("gs://bucket/run")
    with pytest.raises(UserError, match="no kind of store"):
        urls.open_store("s4://bucket/run")
