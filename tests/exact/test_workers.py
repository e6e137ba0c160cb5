"""A loader's workers do not collect the garbage that they inherit."""

import gc
import os

import paddle

from paddle_resume.core.batching import Batching
from paddle_resume.data.loader import ResumableLoader, inspect_loader
from tests.kit import data


def test_a_worker_leaves_its_parents_garbage_alone(tmp_path):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    loader = paddle.io.DataLoader(data.Points(4), num_workers=1, worker_init_fn=lambda _: gc.collect())
    gc.disable()
    try:
        Garbage()
        assert len(list(loader)) == 4
        assert len(list(ResumableLoader(loader, *inspect_loader(loader, Batching(1), 0)))) == 4
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]
