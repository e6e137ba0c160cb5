"""Checkpoints made from numpy arrays, through the store alone."""

import numpy as np

from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.pieces import Piece
from paddle_resume.engine.writer import Commit, Writer
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.manager import catalog
from paddle_resume.manager.retention import Retention
from paddle_resume.storage import commit, sweeper


def payload(piece, array):
    return Payload(piece, np.ascontiguousarray(array).reshape(-1).view(np.uint8).view)


def weight(value):
    return Piece("model", "weight", "F32", (4,)), np.full(4, value, np.float32)


def save(run, step, sequence, contents=None, limit=None):
    """`contents` are (piece, array) pairs. By default, the one weight holds the sequence number."""
    target = run / f"checkpoint-{step}"
    draft = Manifest(
        sequence=sequence,
        global_step=step,
        saved_at="",
        layout=Layout(1),
        optimizer=None,
        metadata={},
        files={},
        side_files={},
        pieces=(),
    )
    stale = frozenset(catalog.contents(target))
    plan = Commit(draft, "model.safetensors.index.json", Retention(limit), stale, over_stock=False, writers=[0])
    writer = Writer(commit.new_staging(run), target, 0, 1, 60, plan)
    contents = [*(contents or [weight(sequence)]), (Piece("state", "value", "U8", (1,)), np.zeros(1, np.uint8))]
    writer.start([payload(*content) for content in contents], in_thread=False)
    writer.join(60)
    sweeper.wait()
    if failure := writer.failure():
        raise failure
    return target
