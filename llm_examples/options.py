"""This module reads an example's options from JSON configs and flags."""

import json
import sys
from pathlib import Path
from typing import Any

from paddlenlp.trainer import PdArgumentParser

from paddle_resume import cpu_fleet


def parse(*kinds: type) -> tuple[Any, ...]:
    """Return one instance of each dataclass. Configs come first on the command line, and what comes later wins."""
    words, flags = sys.argv[1:], []
    while words and words[0].lower().endswith(".json") and not words[0].startswith("-"):
        flags += _as_flags(Path(words.pop(0)).expanduser())
    # Making TrainingArguments starts Fleet. This does nothing on an accelerator.
    cpu_fleet.enable()
    parser = PdArgumentParser(kinds)
    *parsed, unknown = parser.parse_args_into_dataclasses(flags + words, return_remaining_strings=True)
    if unknown:
        raise SystemExit(f"Unknown options: {' '.join(unknown)}. A config comes before all flags. --help lists those.")
    return tuple(parsed)


def _as_flags(config: Path) -> list[str]:
    """Return a config as flags. PdArgumentParser's own reader fails on a BOM, and turns null into the text "None"."""
    try:
        values = json.loads(config.read_bytes())
    except UnicodeDecodeError as error:
        raise SystemExit(f"Cannot read the config {config}: {error}. Save the file as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SystemExit(f"Cannot read the config {config}: {error}.") from error
    if not isinstance(values, dict):
        raise SystemExit(f'The config {config} must be one JSON object, such as {{"max_steps": 100}}.')
    flags = []
    for name, value in values.items():
        if value is not None:
            items = value if isinstance(value, list) else [value]
            flags += [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]
    return flags
