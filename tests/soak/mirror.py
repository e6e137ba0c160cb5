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


def _newest_step():
    manifests = [json.loads(_store().read(name)) for name in _store().names() if name.endswith("/manifest.json")]
    return max(((each["sequence"], each["global_step"]) for each in manifests), default=(0, 0))[1]


class Mirror:
    def __init__(self, process):
        self._process = process
        self.port, self.url = process.submit(_address).result()

    def newest_step(self):
        """0 if there is none. By plain JSON, not by our code."""
        return self._process.submit(_newest_step).result()


@contextlib.contextmanager
def serving():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        mirror = Mirror(process)
        with s3.pointed_at(mirror.port):
            yield mirror
