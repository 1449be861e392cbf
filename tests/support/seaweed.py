"""SeaweedFS on loopback: a store that people run in earnest, where moto is only a model of one."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support import s3

_SERVICES = ("master", "volume", "filer", "s3")


@contextmanager
def seaweed(folder):
    """Gives its S3 endpoint."""
    if (weed := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    keys = s3.environment("")
    credentials = {"accessKey": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as stack:
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        held = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        ports = {name: server.getsockname()[1] for name, server in held.items()}
    command = [weed, "server", "-s3", f"-dir={folder}", "-s3.config=s3.json", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-volume.max=200", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _await(endpoint := f"http://127.0.0.1:{ports['s3.port']}", process, folder / "log")
        yield endpoint
    finally:
        process.kill()
        process.wait()


def _await(endpoint, process, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert process.poll() is None, log.read_text()[-2000:]
        with suppress(OSError), opener.open(f"{endpoint}/status", timeout=5):
            return
        time.sleep(0.2)
    raise TimeoutError(log.read_text()[-2000:])
