"""Checkpoints made from numpy arrays, and faults injected into a store."""

from unittest import mock

import numpy as np
from msgspec.structs import replace

from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import Manifest, now
from paddle_resume.core.pieces import Piece
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.manager import CheckpointManager, Retention
from paddle_resume.storage import FolderStore, receipts

DRAFT = Manifest(
    sequence=0,
    global_step=0,
    saved_at="",
    layout=Layout(1),
    optimizer=None,
    metadata={},
    files={},
    side_files={},
    pieces=(),
)


def payload(piece, array, is_trained=False):
    return Payload(piece, np.ascontiguousarray(array).reshape(-1).view(np.uint8).view, is_trained)


def weight(value):
    return Piece("model", "weight", "F32", (4,)), np.full(4, value, np.float32)


def fill(staging, shares, index_name=None, **fields):
    """Write each rank's (piece, array) pairs, and return the manifest, which has the given `fields`."""
    for rank, share in enumerate(shares):
        receipts.deliver(staging.folder, [payload(*content) for content in share], rank, len(shares))
    delivered = receipts.collect(staging.folder, range(len(shares)), print)
    return receipts.seal(staging.folder, replace(DRAFT, **fields), delivered, index_name)


def save_to(store, step, sequence, contents=None, **fields):
    """`contents` are (piece, array) pairs. By default, the one weight holds the sequence number."""
    contents = [*(contents or [weight(sequence)]), (Piece("state", "value", "U8", (1,)), np.full(1, 192, np.uint8))]
    staging = store.begin(f"checkpoint-{step}")
    manifest = fill(staging, [contents], "model.safetensors.index.json", sequence=sequence, global_step=step, **fields)
    return store.commit(staging, manifest)


def save(run, step, sequence, contents=None, limit=None):
    path = save_to(store := FolderStore(run), step, sequence, contents)
    CheckpointManager(store).rotate(Retention(limit))
    return path


class Job:
    """One start of a job, as a store sees it. It goes on from `source`, which the user may have chosen `by_hand`."""

    def __init__(self, run, source=None, by_hand=False):
        self.store = FolderStore(run)
        run.mkdir(exist_ok=True)
        self.store.recover()
        self.store.start_from(source and source.lineage)
        if by_hand:
            self.store.note_resume(source)

    def save(self, step, values=(0, 0), files=None):
        """Save one trained weight with these values, and these side files."""
        store, value = self.store, Piece("state", "value", "U8", (1,))
        staging = store.begin(f"checkpoint-{step}")
        store.count_save()
        for name, text in (files or {}).items():
            (staging.folder / name).write_text(text)
        trained = payload(Piece("model", "weight", "F32", (2,)), np.array(values, np.float32), is_trained=True)
        store.write(staging.folder, [trained, payload(value, np.full(1, 192, np.uint8))], 0, 1)
        draft = store.add_history(replace(DRAFT, global_step=step, saved_at=now()), "", 0)
        return store.commit(staging, store.seal(staging, draft, None, print))


def described(name, step, metric=None):
    """A checkpoint as a retention rule sees it."""
    return CheckpointInfo(None, name, step=step, metric=metric)


def before(method, fault, store=FolderStore):
    """A patch with which the store calls `fault` before each call of one of its methods. `fault` may wait or raise."""
    real = getattr(store, method)
    return mock.patch.object(store, method, lambda *args, **kwargs: (fault(), real(*args, **kwargs))[1])


def raising(error):
    return mock.Mock(side_effect=error)
