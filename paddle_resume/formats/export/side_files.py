"""This module copies what lies beside a checkpoint's tensors into an export: the configuration, the tokenizer."""

import fnmatch
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from paddle_resume.core import names
from paddle_resume.errors import DamagedCheckpointError, UnsupportedError, listed
from paddle_resume.formats.checkpoint import CONFIG, Checkpoint
from paddle_resume.formats.stock import files as stock
from paddle_resume.formats.stock.files import LORA_CONFIG, SCALER, SCHEDULER

_OTHER_ADAPTERS = {"vera_config.json": "VeRA", "lokr_config.json": "LoKr", "prefix_config.json": "prefix-tuning"}
# These are never copied: our own files, and tensors that a script saved, which PaddleNLP might load in place of ours.
_NEVER = (
    names.MANIFEST,
    names.DAMAGE_NOTE,
    names.UNCONFIRMED,
    "manifest-*-of-*.json",
    *(f"{stem}*.safetensors*" for stem in ("model", "peft_model", "optimizer", "master_weights")),
    *("*model_state*.pdparams*", "optimizer*.pdopt", "rng_state*.pth", SCHEDULER, SCALER),
)
# No manifest lists the tensor files of a stock folder, or the other files that only its Trainer reads.
_STOCK_ONLY = (
    *("*.safetensors*", "*.pdparams*", "*.pdopt*", ".*", "saved_signal_*"),
    *(stock.MODEL_META, stock.EXPORTED, stock.PICKLED_STATE),
    *(f"{folder}/*" for folder in stock.FLEX_FOLDERS.values()),
)
_LAYOUT_KEYS = re.compile(
    r"\w+_parallel_(degree|size|rank)|virtual_pp_degree|(fuse_)?sequence_parallel(_allreduce)?|tensor_parallel_output"
)


class SideFiles:
    """The files of a checkpoint that are there for other tools."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.path
        self._listed = checkpoint.manifest.side_files
        self._changed = checkpoint.changed_side_files()
        self._tensor_files = checkpoint.manifest.files
        self._has_manifest = checkpoint.has_manifest
        self._never = _NEVER if checkpoint.has_manifest else (*_NEVER, *_STOCK_ONLY)

    def has(self, name: str) -> bool:
        return name in self._listed if self._has_manifest else (self._folder / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else None
        except (OSError, ValueError, RecursionError) as error:
            raise DamagedCheckpointError(f"{path} cannot be read: {error}. Restore it, and export again.") from error
        if not isinstance(content, dict):
            raise DamagedCheckpointError(f"{path} is missing, or no JSON object. Restore it, and export again.")
        return content

    def weights_stem(self) -> str:
        """Return the start of the weight files' names. Raise for an adapter that cannot be loaded from safetensors."""
        for name, kind in _OTHER_ADAPTERS.items():
            if self.has(name):
                raise UnsupportedError(
                    f"{self._folder} holds a {kind} adapter, which cannot be exported. "
                    "Open that folder with the adapter's own from_pretrained."
                )
        if not self.has(LORA_CONFIG):
            return "model"
        config = self.read_json(LORA_CONFIG)
        if config.get("pissa") or config.get("loraga"):
            raise UnsupportedError(
                f"{self._folder} holds a PiSSA or LoRA-GA adapter with its rewritten base model, which cannot be "
                "exported. Resume from it, and call save_model()."
            )
        return "peft_model"

    def copy(self, target: Path, *, dtype: str | None = None, without: Collection[str] = ()) -> list[str]:
        """Copy the files to `target`, with the configuration made fit for one process. Return notes for the user."""

        def wanted(name: str) -> bool:
            is_tensors = name in self._tensor_files or any(fnmatch.fnmatchcase(name, each) for each in self._never)
            return not is_tensors and name not in without

        if missing := [name for name in filter(wanted, self._listed) if not (self._folder / name).is_file()]:
            raise DamagedCheckpointError(f"{self._folder} lacks {listed(missing)}. Restore that, and export again.")
        links = []
        for name in self._list_files(wanted):
            if self._leads_outside(name):
                links.append(name)
                continue
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if name in (CONFIG, LORA_CONFIG):
                config = _drop_layout(self.read_json(name))
                if dtype:
                    config |= dict.fromkeys(["dtype", *config.keys() & {"torch_dtype"}], dtype)
                (target / name).write_text(json.dumps(config, indent=2) + "\n")
            else:
                shutil.copyfile(self._folder / name, target / name)
        notes = [f"Left out, as links to something outside the checkpoint: {listed(links)}."] if links else []
        if changed := [name for name in filter(wanted, self._changed) if name not in links]:
            notes.append(f"Changed since the save, and taken as they are now: {listed(changed)}.")
        return notes

    def _list_files(self, wanted: Callable[[str], bool]) -> Iterator[str]:
        """Return the wanted files, with those that a script added and the manifest does not know."""
        found = (Path(folder, name) for folder, _, files in os.walk(self._folder) for name in files)
        added = (path.relative_to(self._folder).as_posix() for path in found if path.is_file())
        return filter(wanted, dict.fromkeys((*self._listed, *added)))

    def _leads_outside(self, name: str) -> bool:
        """Return True for a link that could bring a private file into the export. One that was saved is no secret."""
        is_as_saved = name in self._listed and name not in self._changed
        return not is_as_saved and not (self._folder / name).resolve().is_relative_to(self._folder.resolve())


def _drop_layout(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the parallel degrees at every level, since a model of several parts nests their configurations."""
    kept = {key: value for key, value in config.items() if not _LAYOUT_KEYS.fullmatch(key)}
    return {key: _drop_layout(value) if isinstance(value, dict) else value for key, value in kept.items()}
