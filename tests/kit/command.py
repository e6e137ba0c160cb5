"""Calling the paddle-resume command in this process, and checkpoints of any cut for it to look at."""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_resume.cli import main
from paddle_resume.core import values
from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import Box, Piece
from paddle_resume.storage import FolderStore
from tests.kit.stores import fill

PROJECT = Path(__file__).parents[2]
PROGRAM = [sys.executable, "-m", "paddle_resume"]
_CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int64": "I64", "bool": "BOOL", "uint8": "U8"}


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(list(map(str, words)))
    assert "Unexpected" not in err.getvalue()
    return Printed(status, out.getvalue(), err.getvalue())


def ok(*words):
    """The JSON of a call that must succeed."""
    printed = run(*words, "--json")
    assert printed.status == 0, printed
    return printed.json


def snapshot(folder):
    """Changes if anything in the folder is written, even if it is removed again."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def piece_of(name, array, **fields):
    """`weight/moment1` is optimizer state."""
    name, _, slot = name.partition("/")
    return Piece("optimizer" if slot else "model", name, _CODES[array.dtype.name], array.shape, slot, **fields)


def whole(name, array):
    return [[(piece_of(name, array), array)], []]


def flat(name, array):
    """As stage 3 cuts it."""
    spans = [(0, array.size // 3), (array.size // 3, array.size)]
    return [[(piece_of(name, array, span=span), array.reshape(-1)[slice(*span)])] for span in spans]


def fused(name, array):
    """As tensor parallel cuts a matrix that is two halves."""
    if array.ndim != 2:
        return whole(name, array)
    rows, width = array.shape[0], array.shape[1] // 4
    return [
        [
            (
                piece_of(name, array, boxes=tuple(Box((0, at * width), (rows, width)) for at in mine), axis=1),
                np.hstack([np.hsplit(array, 4)[at] for at in mine]),
            )
        ]
        for mine in ((0, 2), (1, 3))
    ]


def save(folder, step, tensors=None, *, cut=whole, more=(), files=None, state=None, **fields):
    """A checkpoint of two ranks. `more` are (piece, array) pairs, `files` side files, and `fields` the manifest's."""
    tensors = {"weight": np.full(4, step, np.float32)} if tensors is None else tensors
    shares = [[], list(more)]
    for name, array in tensors.items():
        for share, pieces in zip(shares, cut(name, array), strict=True):
            share += pieces
    for name, value in ({"scaler": {}} | (state or {})).items():
        data = np.frombuffer(values.encode(value, name), np.uint8)
        shares[0].append((Piece("state", name, "U8", data.shape), data))
    store = FolderStore(folder)
    staging = store.begin(f"checkpoint-{step}")
    for name, content in (files or {}).items():
        (staging.folder / name).parent.mkdir(exist_ok=True)
        (staging.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    usual = {
        "sequence": step,
        "global_step": step,
        "saved_at": "2020-01-01T00:00:00+00:00",
        "layout": Layout(2, tensor_parallel=2) if cut is fused else Layout(2, sharding=2, sharding_stage=3),
        "optimizer": "AdamW",
    }
    return store.commit(staging, fill(staging, shares, **usual | fields))
