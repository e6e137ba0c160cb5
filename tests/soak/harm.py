"""What is done to the job and to its files."""

import json
import os
import shutil
import signal
import time
from collections import defaultdict

from tests.kit.files import flip_bit

BLOWS = {
    "SIGKILL to one rank": signal.SIGKILL,
    "SIGKILL to all ranks": signal.SIGKILL,
    "SIGTERM to one rank": signal.SIGTERM,
    "SIGUSR1 to one rank": signal.SIGUSR1,
}


def is_saving(start):
    return any(start.disks.glob("*/.staging-*")) or any(start.disks.glob("*/checkpoint-*/UNCONFIRMED"))


def _wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def strike(start, blow, victim, delay, aimed, pids):
    """From outside the ranks, so that it falls on any instruction. If `aimed`, the delay counts from a save's start."""
    _wait_for((start.notes / "cue").exists, 100)
    _wait_for(lambda: not aimed or is_saving(start), 2)
    time.sleep(delay)
    os.kill(-pids[0] if "all" in blow else pids[victim], BLOWS[blow])
    (start.notes / "struck").touch()


DAMAGES = {
    "a flipped bit": lambda path, dice: flip_bit(path, dice.randrange(path.stat().st_size), dice.randrange(8)),
    "a truncated file": lambda path, dice: os.truncate(path, dice.randrange(path.stat().st_size)),
    "a deleted file": lambda path, dice: path.unlink(),
}


class Vandal:
    """Damages the newest checkpoint, but only while another is untouched. With none, the right answer is to stop."""

    def __init__(self, disks):
        self._disks = disks
        self._touched = set()  # the manifests of damaged, abandoned and copied checkpoints

    def untouched(self):
        """The step and the folders of each save that all disks have, newest first. By plain JSON, not by our code."""
        saves = defaultdict(list)
        for path in self._disks.glob("*/checkpoint-*/manifest.json"):
            if (text := path.read_bytes()) not in self._touched and not (content := json.loads(text))["non_finite"]:
                saves[content["sequence"], content["global_step"]].append(path.parent)
        count = len(list(self._disks.glob("*")))
        return [(step, folders) for (_, step), folders in sorted(saves.items(), reverse=True) if len(folders) == count]

    def rule_out(self, folders):
        self._touched.update(path.read_bytes() for folder in folders for path in folder.glob("manifest.json"))

    def survey(self):
        """The step of each untouched manifest, for `abandon`."""
        return {(each / "manifest.json").read_bytes(): step for step, folders in self.untouched() for each in folders}

    def abandon(self, surveyed, after):
        self._touched.update(text for text, step in surveyed.items() if step > after)

    def copy_in(self, source):
        """Copy a checkpoint, which lies as disk/checkpoint-N in `source`, onto the disks that have no such folder."""
        pairs = [(folder, self._disks / folder.relative_to(source)) for folder in source.glob("*/checkpoint-*")]
        if not pairs or any(target.exists() for _, target in pairs):
            return False
        self.rule_out([shutil.copytree(folder, target) for folder, target in pairs])
        return True

    def damage(self, kind, dice):
        if len(saves := self.untouched()) < 2:
            return False
        folder = dice.choice(sorted(saves[0][1]))
        DAMAGES[kind](dice.choice([folder / "manifest.json", *sorted(folder.glob("*.safetensors"))]), dice)
        self.rule_out([folder])
        return True
