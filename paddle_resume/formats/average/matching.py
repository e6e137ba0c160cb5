"""This module refuses to average checkpoints of different models, and names the tensors in which they differ."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, NoReturn

from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import FLOATS, Piece
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.average.members import Member
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint, read_json_object
from paddle_resume.formats.stock.files import LORA_CONFIG

# These settings scale what an adapter adds to its base, so equal weights would mean different models.
_SCALING = ("lora_alpha", "rslora")


class _Base(NamedTuple):
    """What a checkpoint records of an adapter's frozen base model."""

    shapes: dict[str, list[int]]
    hashes: dict[tuple[str, str], object]  # by the name of a tensor and the label of a shard


def check_same_model(members: Sequence[Member]) -> list[str]:
    """Raise unless all members are of one model. Return notes on what could not be checked."""
    first = members[0]
    for other in members[1:]:
        if differences := _compare_weights(first, other) or _compare_scaling(first.checkpoint, other.checkpoint):
            _refuse(first, other, f"are of different models: {'; '.join(differences)}")
    bases = [_read_base(each.checkpoint) for each in members]
    for (one, a), (other, b) in combinations(zip(members, bases, strict=True), 2):
        if differing := _compare_bases(a, b):
            _refuse(one, other, f"are adapters on different base models, which differ in {listed(differing)}")
    is_adapter = any(base.hashes for base in bases) or (first.checkpoint.path / LORA_CONFIG).is_file()
    if is_adapter and not all(base.hashes and base.hashes.keys() == bases[0].hashes.keys() for base in bases):
        return [
            "Make sure that these adapters were trained on one base model. That cannot be checked in full, because "
            "their layouts split it differently, or one of them does not record it."
        ]
    return []


def _refuse(one: Member, other: Member, problem: str) -> NoReturn:
    raise IncompatibleCheckpointError(
        f"{one.checkpoint.path} and {other.checkpoint.path} {problem}. Average only checkpoints of one model."
    )


def _compare_weights(one: Member, other: Member) -> list[str]:
    a, b = one.weights, other.weights
    unlike = (name for name in a if name in b and not _can_mix(a[name], b[name]))
    kinds = {
        "only the first has": [name for name in a if name not in b],
        "only the second has": [name for name in b if name not in a],
        "they differ in": [f"{name} ({_form(a[name])} and {_form(b[name])})" for name in unlike],
    }
    return [f"{kind} {listed(names)}" for kind, names in kinds.items() if names]


def _can_mix(a: Piece, b: Piece) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or {a.dtype, b.dtype} <= FLOATS)


def _form(piece: Piece) -> str:
    return f"{DTYPES[piece.dtype].name}{list(piece.shape)}"


def _compare_scaling(one: Checkpoint, other: Checkpoint) -> list[str]:
    a, b = (read_json_object(each.path / LORA_CONFIG) for each in (one, other))
    return [f"{key} is {a[key]} and {b[key]}" for key in _SCALING if key in a and key in b and a[key] != b[key]]


def _read_base(checkpoint: Checkpoint) -> _Base:
    """Join the records of all ranks. They are empty unless the checkpoint is an adapter's, and one of ours."""
    base = _Base({}, {})
    for piece in checkpoint.pieces("state"):
        record = checkpoint.decode(piece) if piece.name == "base_model" else None
        if isinstance(record, str):
            # Earlier releases saved one hash for all of a rank's shards.
            base.hashes["the hash of their weights", f"{checkpoint.manifest.layout} {piece.rank}"] = record
        elif record is not None:
            try:
                for name, (shape, shard, hashed) in record.items():
                    base.shapes[str(name)], base.hashes[str(name), str(shard)] = shape, hashed
            except (AttributeError, TypeError, ValueError) as error:
                raise DamagedCheckpointError(f"{piece.name} in {checkpoint.path} is not valid: {error}.") from error
    return base


def _compare_bases(a: _Base, b: _Base) -> list[str]:
    differing = {key[0] for key in a.hashes.keys() & b.hashes.keys() if a.hashes[key] != b.hashes[key]}
    if a.shapes and b.shapes:
        # A name with a mark is that of a shard or a copy, which another layout need not have.
        names = (name for name in a.shapes | b.shapes if "@" not in name)
        differing |= {name for name in names if a.shapes.get(name) != b.shapes.get(name)}
    return sorted(differing, key=natural_key)
