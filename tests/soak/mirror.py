"""An S3 server in a process of its own, since the trial forks and a server has threads."""

import contextlib
import functools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.kit import s3

_store = functools.cache(s3.Store)


def _address():
    return _store().port, _store().url


def _newest():
    manifests = [json.loads(_store().read(name)) for name in _store().names() if name.endswith("/manifest.json")]
    return max(
        ((each["sequence"], each["global_step"]) for each in manifests if not each["non_finite"]), default=(0, 0)
    )


class Mirror:
    def __init__(self, process):
        self._process = process
        self.port, self.url = process.submit(_address).result()

    def newest(self):
        """The sequence number and the step of the last finite upload, or zeros. By plain JSON, not by our code."""
        return self._process.submit(_newest).result()

    def newest_step(self):
        return self.newest()[1]


@contextlib.contextmanager
def serving():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        mirror = Mirror(process)
        with s3.pointed_at(mirror.port):
            yield mirror
