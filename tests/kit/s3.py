"""moto's S3 server on loopback, with a hook before each request."""

import contextlib
import datetime
import functools
import ipaddress
import logging
import os
import socket
import threading
import uuid

import pytest

KEY, SECRET = "DUMMYKEYOFTHETESTS", "dummy/secret+of/the/tests"


def settings(port, certificate=None):
    return ({"AWS_CA_BUNDLE": str(certificate)} if certificate else {}) | {
        "AWS_ENDPOINT_URL": f"{'https' if certificate else 'http'}://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextlib.contextmanager
def pointed_at(port, certificate=None):
    """Nothing of the developer's own may lead to another host: no endpoint, profile or proxy."""
    import fsspec

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in settings(port, certificate).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "session": _models()})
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


def make_certificate(folder):
    """Returns a file with a key and a self-signed certificate for 127.0.0.1."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "the tests")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := folder / "certificate.pem").write_bytes(private + signed.public_bytes(pem))
    return file


class Refusal(Exception):
    """A hook raises it to answer with an S3 error."""


class Server:
    def __init__(self, certificate=None):
        self._tls = certificate and (str(certificate), None)
        self.hook = lambda method, key, environ: None
        self.requests = []  # (method, key)
        self.is_away = False
        self.port = 0
        self._server = None
        self.come_back()

    def come_back(self):
        from werkzeug.serving import make_server

        self.is_away = False
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True, ssl_context=self._tls)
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

    def __init__(self, certificate=None):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        super().__init__(certificate)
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

    def archive(self, prefix):
        """Does what a lifecycle rule does. moto then refuses to serve the objects."""
        for name in self.names():
            if name.startswith(prefix):
                self._keys[f"run/{name}"].set_storage_class("GLACIER")

    def restore(self):
        for name in self.names():
            self._keys[f"run/{name}"].restore(1)

    def set_tag(self, name, tag):
        self._keys[f"run/{name}"]._etag = tag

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
def serving(certificate=None):
    store = Store(certificate)
    with pointed_at(store.port, certificate):
        try:
            yield store
        finally:
            store.go_away()
            # No upload may outlive the settings that keep it on loopback.
            wait_for_uploads()
