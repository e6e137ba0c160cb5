"""The planning and the metadata of very large jobs, and a real move from 2 ranks to 4. See docs/performance.md."""

import argparse
import json
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from giants import Job, pieces

from paddle_resume.core import manifest, names
from paddle_resume.core.checksums import PackedFile
from paddle_resume.core.layout import Layout
from paddle_resume.core.listings import Bundle, Census, bundle_pieces, checker_of, decode_listings, encode_bundle
from paddle_resume.core.pieces import Piece, drop_expert_rank
from paddle_resume.core.reads import SavedTensors
from paddle_resume.core.table import PieceTable, Stored
from paddle_resume.core.writes import plan_writes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.storage import receipts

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


class Sent(NamedTuple):
    """These are the encoded listings that the ranks of a job send for a save, and for a load of each section."""

    held: list[list[bytes]]
    needed: dict[str, list[list[bytes]]]


class Cost(NamedTuple):
    """A cost is the median CPU time of some work, the megabytes that its result holds, and those at its peak."""

    seconds: float
    held: float
    peak: float


def _cost(work: Callable[[], object]) -> Cost:
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    tracemalloc.start()  # This slows the work down, so it gets a run of its own.
    result = work()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return Cost(statistics.median(times), held / 1e6, peak / 1e6)


def _encoded(held: list[Piece]) -> list[bytes]:
    return [encode_bundle(bundle) for bundle in bundle_pieces(held, [piece.nbytes < 1 << 16 for piece in held])[0]]


def _encoded_wholes(held: list[Piece], section: str) -> list[bytes]:
    wholes = [piece.whole() for piece in held if piece.section == section]
    return [encode_bundle(bundle) for bundle in bundle_pieces(wholes, [False] * len(wholes))[0]]


def _sent_by(job: Job) -> Sent:
    sent = Sent([], {"model": [], "optimizer": []})
    for held in (pieces(job, rank) for rank in range(job.ranks)):
        sent.held.append(_encoded(held))
        for section, listings in sent.needed.items():
            listings.append(_encoded_wholes(held, section))
    return sent


def _plan(own: list[Piece], sent: Sent, rank: int) -> object:
    """Do what `Planner.plan` does before a first save, without the exchange."""
    sent.held[rank] = _encoded(own)
    return plan_writes(decode_listings(sent.held), rank)


def _look_up(folder: Path, own: list[Piece], sent: Sent, rank: int) -> tuple[object, set[str]]:
    """Do what a load does with the metadata, without the exchanges. Return what it keeps, and the files to open."""
    checkpoint = Checkpoint(folder)
    table = checkpoint.table

    def is_checked(name: str) -> bool:
        return checker_of(name, len(sent.held)) == rank

    # These are the steps of `Fitting.fit`, which needs a live model.
    checked = SavedTensors(piece for name in filter(is_checked, table.runs) for piece in table.samples(name))
    weights, needed = (set(table.names("model")), set(table.keys("model"))), list[Piece]()
    for section, listings in sent.needed.items():
        listings[rank] = _encoded_wholes(own, section)
        needed += Census(decode_listings(listings)).pieces(is_checked)
        assert not checked.misfit(needed, section)
    saved_as = cache(lambda name: SavedTensors(table.samples(name)))
    sources = [saved_as(piece.name).source(drop_expert_rank(piece, set())) for piece in own]
    ordered = sorted(filter(None, sources), key=checkpoint.position)
    assert len(ordered) == len(own)
    assert not any(map(checkpoint.own_copies, ordered))
    files = {stretch.file for piece in ordered for stretch in checkpoint.stretches(piece)}
    return (checkpoint, checkpoint.pieces("state"), checked, weights, saved_as, ordered), files


def _receipts(sent: Sent) -> tuple[list[bytes], int]:
    """Return the ranks' receipts if each piece is written by its first holder, and the number of pieces held."""
    everyones = decode_listings(sent.held)
    census, bundles, codes, encoded = Census(everyones), set[Bundle](), set[int](), []
    for rank, listing in enumerate(everyones):
        sizes, stored = Counter[str](), []
        for bundle in (bundle for bundle in listing if bundle not in bundles):
            name = names.tensor_file_name(bundle.forms[0].section, rank, len(everyones))
            for code in (code for code in census.codes(bundle).tolist() if code not in codes):
                codes.add(code)
                stored.append(Stored(piece := census.piece(code), name, sizes[name]))
                sizes[name] += piece.nbytes
        bundles.update(listing)
        files = {name: PackedFile(size, bytes(8 * -(-size // manifest.BLOCK_SIZE))) for name, size in sizes.items()}
        encoded.append(msgspec.json.encode(receipts.Receipt(files, PieceTable.of(stored).columns, [])))
    return encoded, sum(census.count(bundle) for listing in everyones for bundle in listing)


def _commit(folder: Path, encoded: list[bytes]) -> manifest.Manifest:
    """Do what rank 0 does with the receipts of each save."""
    head: dict[str, Any] = {"sequence": 1, "global_step": 1, "saved_at": "", "optimizer": "AdamW", "metadata": {}}
    draft = manifest.Manifest(**head, layout=Layout(len(encoded)), files={}, side_files={}, pieces=())
    delivered = [msgspec.json.decode(receipt, type=receipts.Receipt) for receipt in encoded]
    content = receipts.seal(folder / "staging", draft, delivered, None)
    (folder / names.MANIFEST).write_bytes(manifest.encode(content))
    return content


def planner_row(job: Job, other: Job, sent: dict[Job, Sent], folder: Path) -> str:
    """Measure the middle rank. It resumes on either size, and the higher figures count."""
    own = {each: (pieces(each, each.ranks // 2), sent[each], each.ranks // 2) for each in (job, other)}
    plan = _cost(partial(_plan, *own[job]))
    delivered, held = _receipts(sent[job])
    started = time.process_time()
    content = _commit(folder, delivered)
    commit, written, files = time.process_time() - started, len(content.pieces), len(content.files)
    read = Cost(*map(max, *(_cost(partial(_look_up, folder, *each)) for each in own.values())))
    size = (folder / names.MANIFEST).stat().st_size
    figures = [
        f"{job.model}, {job.ranks:,} ranks: {job}",
        f"{held:,} | {written:,} | {plan.seconds:.2f} | {plan.peak:.0f} | {commit:.2f}",
        f"{size / 1e6:.0f} | {read.seconds:.2f} | {read.held:.0f} | {read.peak:.0f}",
        f"{len(_look_up(folder, *own[other])[1]):,} of {files:,}",
    ]
    return f"| {' | '.join(figures)} |"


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
    options.output.mkdir(parents=True, exist_ok=True)
    if "planner" in options.parts:
        print("| Job | Pieces held | Pieces written | Plan, s | Its peak, MB | Commit, s | Manifest, MB ", end="")
        print("| Look-up, s | Held, MB | Its peak, MB | Files for a rank |")
        print("| --- " * 11 + "|")
        for pair in JOBS:
            sent = {job: _sent_by(job) for job in pair}
            for job, other in (pair, pair[::-1]):
                with tempfile.TemporaryDirectory(dir=options.output) as scratch:
                    print(planner_row(job, other, sent, Path(scratch)), flush=True)
    if "move" in options.parts:
        print("\n| Move | Held, to the checkpoint | Read, to held | All reads, to the checkpoint | Memory, to held |")
        print("| --- " * 5 + "|")
        for layout in MOVED:
            with tempfile.TemporaryDirectory(dir=options.output) as scratch:
                print(move_row(Path(scratch).resolve(), layout), flush=True)


if __name__ == "__main__":
    main()
