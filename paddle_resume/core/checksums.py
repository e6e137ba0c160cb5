"""This module records a file's size and checksums. A large save has millions of blocks, so each takes only 8 bytes."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from paddle_resume.core.table import Count

_WIDTH = 8


class Checksums(Sequence[str]):
    """The checksums of a file's blocks. Each is looked up as 16 hexadecimal digits."""

    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        if len(packed) % _WIDTH:
            raise ValueError(f"a checksum does not have {_WIDTH} bytes")
        self.packed = packed

    @classmethod
    def parse(cls, texts: Sequence[str]) -> "Checksums":
        parsed = cls(bytes.fromhex("".join(texts)))
        if len(parsed) != len(texts) or set(map(len, texts)) - {2 * _WIDTH}:
            raise ValueError(f"a checksum does not have {2 * _WIDTH} digits")
        return parsed

    def __len__(self) -> int:
        return len(self.packed) // _WIDTH

    def __getitem__(self, index: Any) -> str:
        start = range(0, len(self.packed), _WIDTH)[index]
        return self.packed[start : start + _WIDTH].hex()

    def __iter__(self) -> Iterator[str]:
        return iter(self.packed.hex(" ", _WIDTH).split())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checksums) and self.packed == other.packed

    def __hash__(self) -> int:
        return hash(self.packed)


class File(Struct, frozen=True):
    """A file's size, and the checksum of each of its blocks."""

    size: Count
    xxh3: Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.xxh3, Checksums):
            force_setattr(self, "xxh3", Checksums.parse(self.xxh3))

    def pack(self) -> "PackedFile":
        assert isinstance(self.xxh3, Checksums)
        return PackedFile(self.size, self.xxh3.packed)


class PackedFile(Struct, frozen=True):
    """A `File` as JSON has it since format version 2, with its checksums as one string in base64."""

    size: Count
    xxh3: bytes

    def unpack(self) -> File:
        return File(self.size, Checksums(self.xxh3))
