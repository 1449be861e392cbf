import os
import tempfile

import pytest

from megaloom import Config
from megaloom.core import settings
from megaloom.core.stores import patience
from tests.support import s3
from tests.support.commands import write_config
from tests.support.proxy import Proxy
from tests.support.proxy import proxy as moto_proxy  # noqa: F401
from tests.support.seaweed import seaweed


@pytest.fixture(scope="session")
def before_seaweed(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield Proxy(endpoint)


@pytest.fixture(params=["moto", pytest.param("seaweed", marks=pytest.mark.slow)])
def proxy(request, monkeypatch, tmp_path):
    """In front of each server in turn. Its `bucket` is the URL of an empty one."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(tmp_path / "tmp"))  # For the copies of stored files.
    if request.param == "moto":
        yield request.getfixturevalue("moto_proxy")
        return
    server = request.getfixturevalue("before_seaweed")
    s3.aim_at(server.endpoint, monkeypatch)
    server.bucket = s3.new_bucket()
    yield server
    server.reset()
    s3.client().rm(server.bucket, recursive=True)  # Each bucket takes some of its volumes.


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "_QUIET_SECONDS", 0)
    with settings.override(store_retry_seconds=0.01):
        yield


@pytest.fixture
def config(proxy, tmp_path):
    sections = {"model": {"num_layers": 1}, "train": {"steps": 6, "global_batch_size": 2, "log_interval": 1}}
    return Config.load(write_config(tmp_path, checkpoint={"dir": f"{proxy.bucket}/run"}, **sections))
