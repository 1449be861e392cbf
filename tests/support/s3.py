"""An S3 server on loopback. Import the fixture `bucket` into a test file or a conftest.py."""

import atexit
import functools
import logging
import os
import secrets

import pytest

_aimed_at = []


def environment(endpoint):
    """All that S3's clients need to reach `endpoint`, and nothing that leads them anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def aim_at(endpoint, monkeypatch):
    """Send this process there, and the ranks and commands that it starts."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)
    if _aimed_at != [endpoint]:  # A client keeps the endpoint that it began with, but is slow to make.
        s3fs.S3FileSystem.clear_instance_cache()
        _aimed_at[:] = [endpoint]


@functools.cache
def moto_endpoint():
    """Starts the server, once a process."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    atexit.register(server.stop)
    return f"http://127.0.0.1:{server.get_host_and_port()[1]}"


def client():
    """For a test's own look at the store."""
    import fsspec

    return fsspec.filesystem("s3", use_listings_cache=False)


def new_bucket():
    client().mkdir(name := f"test-{secrets.token_hex(6)}")
    return f"s3://{name}"


@pytest.fixture
def bucket(monkeypatch):
    """The URL of an empty bucket, such as `s3://test-0a1b2c`."""
    aim_at(moto_endpoint(), monkeypatch)
    return new_bucket()
