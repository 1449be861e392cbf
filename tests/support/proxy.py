"""An HTTP proxy on loopback, which fails the requests that a test tells it to."""

import functools
import http.client
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from tests.support import s3

THROTTLE, SERVER_ERROR, DENY = (503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")
CUT_REQUEST, CUT_ANSWER, LOSE_ANSWER = "half of the request", "half of the answer", "done, but no answer"
IGNORE_CONDITION = "as an old server would"
PASSING_FAULTS = (THROTTLE, SERVER_ERROR, CUT_REQUEST, CUT_ANSWER, LOSE_ANSWER)


class Request(NamedTuple):
    method: str
    path: str


class Proxy(ThreadingHTTPServer):
    """`rule` gives each request's fault or None, and may hold it up. `sent` has each answer's request and size."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.endpoint = endpoint.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.rule, self.sent = lambda request: None, []

    def handle_error(self, request, client_address):
        """Clients get killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        request, size = Request(self.command, unquote(self.path)), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size // 2)
        fault = self.server.rule(request)
        if fault == CUT_REQUEST:
            return self.cut()
        body += self.rfile.read(size - size // 2)
        if isinstance(fault, tuple):
            quoted = self.headers.get("Authorization", "").partition("/")[0]
            text = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]} for {quoted}</Message></Error>"
            return self.answer(fault[0], [], b"" if self.command == "HEAD" else text.encode())
        left_out = ("expect", "if-none-match") if fault == IGNORE_CONDITION else ("expect",)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in left_out}
        connection = http.client.HTTPConnection(self.server.target, timeout=60)
        try:
            connection.request(self.command, self.path, body, headers)
            if len(body) < size:  # The client has died, and the server should see just that.
                return self.cut()
            content = (response := connection.getresponse()).read()
        finally:
            connection.close()
        self.server.sent.append((request, len(content)))
        if fault == LOSE_ANSWER:
            return self.cut()
        self.answer(response.status, response.getheaders(), content, fault == CUT_ANSWER)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        kept = {name.title(): value for name, value in headers if name.lower() not in _OWN_HEADERS}
        if self.command != "HEAD" or "Content-Length" not in kept:
            kept["Content-Length"] = len(content)
        for name, value in kept.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if is_cut else content)
        if is_cut:
            self.cut()

    def cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *arguments):
        """It would drown the run's own output."""


_OWN_HEADERS = ("connection", "transfer-encoding")


@functools.cache
def _before_moto():
    return Proxy(s3.moto_endpoint())


@pytest.fixture
def proxy(monkeypatch):
    """In front of moto. Its `bucket` is the URL of an empty one."""
    server = _before_moto()
    s3.aim_at(server.endpoint, monkeypatch)
    server.bucket = s3.new_bucket()
    yield server
    server.reset()
