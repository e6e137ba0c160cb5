"""What the benchmark's processes share."""

import json
import os
import re
from pathlib import Path
from typing import Any

# Llamas of 103M and 10M parameters: with AdamW in float32, 1.2 GB of state and a tenth of that.
SIZES = {
    "large": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 7, "vocab_size": 6400},
    "small": {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 5, "vocab_size": 2000},
}


def memory(field: str = "VmRSS") -> int:
    """Resident bytes now, or with VmHWM their peak since `reset_peak`."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def report(path: str, **figures: Any) -> None:
    Path(path).write_text(json.dumps(figures))


def snapshot_dir(run: Path) -> Path:
    return Path("/dev/shm", f"bench-{run.parent.name}")


def drop_from_cache(folder: Path) -> None:
    os.sync()  # only clean pages can be dropped
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
