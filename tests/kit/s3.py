"""moto's S3 server on loopback, with a hook before each request."""

import contextlib
import functools
import logging
import os
import socket
import threading
import uuid

import pytest

KEY, SECRET = "DUMMYKEYOFTHETESTS", "dummy/secret+of/the/tests"


def settings(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextlib.contextmanager
def pointed_at(port):
    """Nothing of the developer's own may lead to another host: no endpoint, profile or proxy."""
    import fsspec

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in settings(port).items():
            patch.setenv(name, value)
        patch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": settings(port)["AWS_ENDPOINT_URL"], "session": _models()}
        )
        yield


@functools.cache
def _models():
    """A session of its own would cost each client half a second, for reading the description of S3."""
    from aiobotocore.session import AioSession

    return AioSession()


@functools.cache
def _moto():
    from moto.moto_server.werkzeug_app import create_backend_app

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return create_backend_app("s3")


class Refusal(Exception):
    """A hook raises it to answer with an S3 error."""


class Server:
    def __init__(self):
        self.hook = lambda method, key, environ: None
        self.requests = []  # (method, key)
        self.is_away = False
        self.port = 0
        self._server = None
        self.come_back()

    def come_back(self):
        from werkzeug.serving import make_server

        self.is_away = False
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def go_away(self):
        """Requests that are being answered are cut off, and new connections are refused."""
        if not self.is_away:
            self.is_away = True
            self._server.shutdown()
            self._server.server_close()

    def _answer(self, environ, respond):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2].removeprefix("run/")
        self.requests.append(request)
        try:
            self.hook(*request, environ)
        except Refusal as refusal:
            status, code, message = refusal.args
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(f"{status} Refused", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()]
        if self.is_away:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        return _moto()(environ, respond)


class Store(Server):
    """A new bucket, as the server itself sees it. Names are relative to the folder `run` in it."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        super().__init__()
        self._bucket = f"bucket-{uuid.uuid4().hex}"
        self.url = f"s3://{self._bucket}/run"
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._keys = self._backend.create_bucket(self._bucket, "us-east-1").keys

    def names(self):
        return sorted(key.removeprefix("run/") for key in self._keys)

    def folders(self):
        return sorted({name.partition("/")[0] for name in self.names()})

    def read(self, name):
        return self._backend.get_object(self._bucket, f"run/{name}").value

    def write(self, name, data):
        self._backend.put_object(self._bucket, f"run/{name}", data)

    def delete(self, name):
        self._backend.delete_object(self._bucket, f"run/{name}")

    def files(self, folder):
        return {name.partition("/")[2]: self.read(name) for name in self.names() if name.startswith(f"{folder}/")}

    def copy_in(self, *checkpoints):
        for checkpoint in checkpoints:
            for name, data in files(checkpoint).items():
                self.write(f"{checkpoint.name}/{name}", data)

    def flip_bit(self, name):
        data = self.read(name)
        self.write(name, data[:-1] + bytes([data[-1] ^ 1]))

    def hold(self, wanted):
        """Keeps the requests that are `wanted` waiting. Returns the events "one has come" and "let them go"."""
        arrived, released = threading.Event(), threading.Event()

        def hook(method, key, environ):
            if wanted(method, key):
                arrived.set()
                released.wait(120)

        self.hook = hook
        return arrived, released


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for_uploads():
    for thread in threading.enumerate():
        if thread.name == "paddle_resume mirror":
            thread.join(120)


@contextlib.contextmanager
def serving():
    store = Store()
    with pointed_at(store.port):
        try:
            yield store
        finally:
            store.go_away()
            # No upload may outlive the settings that keep it on loopback.
            wait_for_uploads()
