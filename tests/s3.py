"""A real S3 server on loopback, behind a relay that counts the traffic and can stop at a chosen byte.

    from tests.s3 import s3  # noqa: F401

The keys are dummies and the endpoint is explicit, so nothing looks for credentials or talks to another host.
"""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import sys
import threading

import pytest

# It ends with its stdin, and so with the tests, however they end.
_SERVER = """
import logging, os, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)
"""


class Server:
    """moto's, in a process of its own. `stop` and `start` act on the relay, so the objects stay."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-c", _SERVER], **pipes)
        self._behind = ("127.0.0.1", int(self.process.stdout.readline()))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._connections, self._lock = set(), threading.Lock()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        self.environment["AWS_ENDPOINT_URL_S3"] = self.environment["AWS_ENDPOINT_URL"]
        #: Call it in a process that was started before the server, such as a rank of a pool.
        self.connect = functools.partial(_connect, self.environment)
        self.start()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False)

    def start(self):
        self.uploaded = self.downloaded = 0
        self._running, self._watch = True, None

    def stop(self):
        """Break every connection, and each new one."""
        self._running = False
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stop_after(self, count):
        self.after(count, self.stop)

    def after(self, count, action):
        """Call `action` once, when `count` more bytes have passed in either direction."""
        limit = self.uploaded + self.downloaded + count
        self.when(lambda _: self.uploaded + self.downloaded >= limit, action)

    def when(self, condition, action):
        """Call `action` once, before the first bytes pass for which `condition` holds."""
        self._watch = condition, action

    def _accept(self):
        while True:
            client = self._listener.accept()[0]
            threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._behind) as server:
            self._connections |= {client, server}
            answers = threading.Thread(target=self._copy, args=(server, client, "downloaded"), daemon=True)
            answers.start()
            self._copy(client, server, "uploaded")
            answers.join()
            self._connections -= {client, server}

    def _copy(self, source, target, counter):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._running and (content := source.recv(2**16)):
                with self._lock:
                    setattr(self, counter, getattr(self, counter) + len(content))
                    watch = self._watch if self._watch and self._watch[0](content) else None
                    if watch:
                        self._watch = None
                if watch:
                    watch[1]()
                target.sendall(content)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _connect(environment):
    import s3fs

    if os.environ.get("AWS_ENDPOINT_URL") != environment["AWS_ENDPOINT_URL"]:
        s3fs.S3FileSystem.clear_instance_cache()
    os.environ.update(environment)


_shared_server = functools.cache(Server)


@pytest.fixture
def s3():
    """The server, with a new bucket at `s3.url`."""
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    server = _shared_server()
    # The variables stay after the test, so that a thread that outlives it can reach nothing else.
    server.connect()
    server.url = f"s3://bucket-{secrets.token_hex(4)}"
    server.fs.mkdir(server.url)
    server.start()
    yield server
    server.start()
    server.fs.rm(server.url, recursive=True)
