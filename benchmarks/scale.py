"""The planner alone on very large jobs, and a real move from 2 ranks to 4. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from giants import Job, pieces

from paddle_resume.core import manifest, names
from paddle_resume.core.geometry import plan_transfers
from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import Piece, drop_expert_rank
from paddle_resume.core.writes import Bundle, bundle_pieces, decode_listings, encode_bundle, plan_writes

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "llm_examples"))
from launching import launch  # noqa: E402

# Each job, and the one that it grows or shrinks to.
JOBS = [
    (Job("70B dense", "stage 1", 128, tensor=8, pipeline=4), Job("70B dense", "stage 1", 1024, tensor=8, pipeline=4)),
    (Job("70B dense", "split_param", 128, 8, 4), Job("70B dense", "split_param", 1024, 8, 4)),
    (Job("70B dense", "stage 3", 128), Job("70B dense", "stage 3", 1024)),
    (Job("600B MoE", "split_param", 128, pipeline=8, experts=16), Job("600B MoE", "split_param", 1024, 1, 8, 32)),
]
MOVED = ["stage 1", "split_param", "stage 3", "tensor"]


def _encoded(held: list[Piece]) -> list[bytes]:
    return [encode_bundle(bundle) for bundle in bundle_pieces(held, [piece.nbytes < 1 << 16 for piece in held])[0]]


def _stored(everyones: list[list[Bundle]]) -> list[manifest.Stored]:
    """Each distinct piece, in the file of its first holder. Which holder writes it does not change the count."""
    holders: dict[Bundle, int] = {}
    for rank, listing in enumerate(everyones):
        for bundle in listing:
            holders.setdefault(bundle, rank)
    files: dict[Piece, str] = {}
    for bundle, rank in holders.items():
        name = names.tensor_file_name(bundle.pieces[0].section, rank, len(everyones))
        for piece in bundle.pieces:
            files.setdefault(drop_expert_rank(piece, set()), name)
    sizes: dict[str, int] = defaultdict(int)
    stored = []
    for piece, name in files.items():
        stored.append(manifest.Stored(piece, name, sizes[name]))
        sizes[name] += piece.nbytes
    return stored


def _manifest(job: Job, stored: list[manifest.Stored]) -> bytes:
    sizes = {each.file: each.offset + each.piece.nbytes for each in stored}
    files = {name: manifest.File(size, ("0" * 16,) * -(-size // manifest.BLOCK_SIZE)) for name, size in sizes.items()}
    head: dict[str, Any] = {
        "sequence": 1,
        "global_step": 1,
        "saved_at": "",
        "optimizer": "AdamW",
        "metadata": {},
        "side_files": {},
    }
    return manifest.encode(manifest.Manifest(**head, layout=Layout(job.ranks), files=files, pieces=tuple(stored)))


def _files_needed(stored: list[manifest.Stored], job: Job) -> int:
    """By the middle rank of `job`, if no other rank passed it anything."""
    saved = defaultdict(list)
    for each in stored:
        saved[each.piece.key].append(each)
    needed = (drop_expert_rank(piece, set()) for piece in pieces(job, job.ranks // 2))
    return len({each.file for piece in needed for each in saved[piece.key] if any(plan_transfers(each.piece, piece))})


def planner_row(job: Job, other: Job) -> str:
    encoded = [_encoded(pieces(job, rank)) for rank in range(job.ranks)]
    own = pieces(job, 0)
    started = time.perf_counter()
    encoded[0] = _encoded(own)
    everyones = decode_listings(encoded)
    plan_writes(everyones, 0)
    planning = time.perf_counter() - started

    stored = _stored(everyones)
    text = _manifest(job, stored)
    started = time.perf_counter()
    files = len(manifest.decode(text, Path()).files)
    parsing = time.perf_counter() - started
    held = sum(len(bundle.pieces) for listing in everyones for bundle in listing)
    figures = f"{planning:.2f} | {held:,} | {len(stored):,} | {len(text) / 1e6:.0f} | {parsing:.2f}"
    return f"| {job.model}, {job.ranks:,} ranks: {job} | {figures} | {_files_needed(stored, other):,} of {files:,} |"


def move_row(scratch: Path, layout: str) -> str:
    folder = scratch / layout
    launch([HERE / "move_case.py", folder, layout, "save"], 2, scratch)
    launch([HERE / "move_case.py", folder, layout, "load"], 4, scratch)
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    saved = sum(path.stat().st_size for path in folder.glob("checkpoint-*/*.safetensors"))
    figures = [
        max(rank["held"] for rank in ranks) / saved,
        max(rank["read"] / rank["held"] for rank in ranks),
        sum(rank["read"] for rank in ranks) / saved,
        max(rank["extra memory"] / rank["held"] for rank in ranks),
    ]
    return f"| {layout}, 2 to 4 | {' | '.join(f'{figure:.2f}' for figure in figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["planner", "move"], default=["planner", "move"])
    parser.add_argument("--output", type=Path, default="bench_output", help="for scratch files; needs 2 GB")
    options = parser.parse_args()
    if "planner" in options.parts:
        print("| Job | Plan, s | Pieces held | Pieces written | Manifest, MB | Its parsing, s | Files for a rank |")
        print("| --- " * 7 + "|")
        for small, large in JOBS:
            print(planner_row(small, large), planner_row(large, small), sep="\n", flush=True)
    if "move" in options.parts:
        print("\n| Move | Held, to the checkpoint | Read, to held | All reads, to the checkpoint | Memory, to held |")
        print("| --- " * 5 + "|")
        options.output.mkdir(parents=True, exist_ok=True)
        for layout in MOVED:
            with tempfile.TemporaryDirectory(dir=options.output) as scratch:
                print(move_row(Path(scratch).resolve(), layout), flush=True)


if __name__ == "__main__":
    main()
