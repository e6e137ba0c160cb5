"""The run under fire, and its comparison with the unbroken one."""

import contextlib
import random
import shutil
import signal
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tests.kit import wholes
from tests.kit.forks import job
from tests.kit.layouts import LAYOUTS
from tests.soak import harm, mirror
from tests.soak.starts import LEASH, SAMPLES, STEPS_IN_EPOCH, Start, train

TOLERANCE = 2e-6  # as for any move between layouts
LONGEST_CUE = 5
FIRST = "stage 1"
KINDS = {
    "One shared disk": {"own_disks": False, "mirrored": False},
    "A disk for each of two nodes": {"own_disks": True, "mirrored": False},
    "Two such disks and a mirror": {"own_disks": True, "mirrored": True},
}


@dataclass
class Outcome:
    events: Counter = field(default_factory=Counter)
    layouts: set = field(default_factory=set)
    steps: int = 0
    repeated: int = 0  # steps that were lost, and trained again
    difference: float = 0.0
    seconds: float = 0.0


class Trial:
    def __init__(self, folder, seed, starts, *, own_disks, mirrored, minutes):
        self.folder, self.starts, self.own_disks, self.mirrored = folder, starts, own_disks, mirrored
        self.mirror = None
        self.dice = random.Random(f"{seed} {own_disks}")
        self.snapshot_dice = random.Random(f"{seed} snapshots")
        self.began = time.monotonic()
        self.deadline = self.began + 60 * minutes
        self.epochs = 1 + starts * (LONGEST_CUE + LEASH + 1) // STEPS_IN_EPOCH
        self.vandal = harm.Vandal(folder / "disks")
        self.outcome = Outcome()
        self.trained = {}  # the samples of each step that led to the present weights
        self.safe = 0  # the step that the next start must at least resume from
        self.count = 0
        self.before = {}  # the checkpoints that the last start found
        self.abandoned_upload = None  # the mirror's newest when the run last went back

    def run(self):
        with mirror.serving() if self.mirrored else contextlib.nullcontext() as self.mirror:
            return self._run()

    def _run(self):
        unbroken, samples = self._unbroken()
        ranks = None
        for _ in range(self.starts):
            start = self._plan_start(self.dice.randint(0, LONGEST_CUE))
            self.outcome.events["changes of rank count"] += ranks not in (None, len(start.seats))
            ranks = len(start.seats)
            if self.dice.random() < 0.12:
                self._go_back(start)
            self._cut_short(start)
            if self.dice.random() < 0.08 and self.vandal.untouched():
                self._diverge()
            if self.dice.random() < 0.25:
                self._copy()
            kind = self.dice.choice([*harm.DAMAGES, *[None] * 5])
            if kind and self.vandal.damage(kind, self.dice):
                self.outcome.events[kind] += 1
                self.safe = self.vandal.untouched()[0][0]
            if self.mirror:
                self._lose_disks(self.dice.choice(["a", "b", "ab", "", ""]))
        # Layouts round differently, so going on to the schedule's end would only add noise to the comparison.
        last = min((max(self.trained, default=0) // STEPS_IN_EPOCH + 2) * STEPS_IN_EPOCH, len(samples))
        reached, expected = self._finish_at(last), _weights(unbroken, last)
        samples = {step: indices for step, indices in samples.items() if step <= last}

        assert self.trained == samples, "a step had other samples than in the unbroken run"
        for first in range(0, len(samples), STEPS_IN_EPOCH):
            epoch = [index for step in range(first, first + STEPS_IN_EPOCH) for index in self.trained[step + 1]]
            assert sorted(epoch) == list(range(SAMPLES)), f"the epoch after step {first} lost or repeated a sample"
        assert reached.keys() == expected.keys()
        self.outcome.difference = float(np.max([np.abs(reached[name] - expected[name]).max() for name in expected]))
        assert self.outcome.difference <= TOLERANCE, f"weights or moments differ by {self.outcome.difference:.2g}"
        self.outcome.steps, self.outcome.seconds = len(samples), time.monotonic() - self.began
        return self.outcome

    def _go_back(self, start):
        if len(saves := self.vandal.untouched()) > 1:
            kept = self.dice.randrange(1, len(saves))
            self.safe, (folder, *_) = saves[kept]
            start.resume = folder.name
            self.abandoned_upload = self.mirror and self.mirror.newest()
            self.outcome.events["gone back by hand"] += 1

    def _diverge(self):
        start = self._plan_start(None, FIRST)
        start.diverges, start.flags["save_steps"] = True, 1
        ended = self._launch(start)
        assert all(rank.status == 0 for rank in ended), ended
        self._follow(start, [record for record in start.records() if "began" in record])
        self.outcome.events["starts that saved only NaN"] += 1

    def _copy(self):
        """Take a backup, put an old one back, or bring in a checkpoint of another run."""
        backup, saves = self.folder / "backup", self.vandal.untouched()
        if saves and not self.own_disks and self.dice.random() < 0.3:
            self.outcome.events["copies from another run"] += self.vandal.copy_in(self.folder / "unbroken/disks")
        elif saves and not backup.exists():
            for folder in saves[-1][1]:
                shutil.copytree(folder, backup / folder.relative_to(self.folder / "disks"))
        elif saves and self.vandal.copy_in(backup):
            self.outcome.events["copies from a backup"] += 1
            shutil.rmtree(backup)

    @property
    def _mirror_follows(self):
        """Whether the mirror has had a save since the run went back. Until then, this test cannot tell its newest."""
        return self.mirror and self.mirror.newest() != self.abandoned_upload

    def _lose_disks(self, names):
        if names and self._mirror_follows and (step := self.mirror.newest_step()):
            shutil.rmtree(self.folder / "backup", ignore_errors=True)  # it may be ahead of the mirror
            for name in names:
                shutil.rmtree(self.folder / "disks" / name, ignore_errors=True)
                (self.folder / "disks" / name).mkdir()
            self.outcome.events["one disk lost" if len(names) == 1 else "both disks lost"] += 1
            self.safe = step

    def _plan_start(self, cue, layout=None):
        # Layouts draw their first weights differently. After the first commit, a start has weights that must not last.
        is_first = not (self.vandal.untouched() or (self.mirror and self.mirror.newest_step()))
        names = [name for name, layout in LAYOUTS.items() if layout.ranks > self.own_disks]
        layout = FIRST if is_first else layout or self.dice.choice(names)
        seats = ["ab"[rank % 2 * self.own_disks] for rank in range(LAYOUTS[layout].ranks)]
        self.dice.shuffle(seats)
        flags = {
            "save_steps": self.dice.randint(1, 3) if cue is not None else 50,
            "save_total_limit": 3,
            "use_async_save": self.dice.random() < 0.5,
            "save_on_signal": True,
            "save_on_each_node": self.own_disks,
            "checkpoint_mirror": self.mirror and self.mirror.url,
        }
        self.outcome.layouts.add(layout)
        self.count += 1
        notes, seed = self.folder / f"start-{self.count}", 0 if is_first else self.count
        start = Start(self.folder / "disks", notes, self.epochs, layout, "".join(seats), flags, seed, cue=cue)
        start.takes_snapshots = self.snapshot_dice.random() < 0.7
        return start

    def _launch(self, start, meanwhile=None):
        left = int(self.deadline - time.monotonic())
        assert left > 1, "the time is up"
        start.notes.mkdir(parents=True)
        self.before = self.vandal.survey()
        return job(len(start.seats), partial(train, start), meanwhile=meanwhile, timeout=left)

    def _unbroken(self):
        folder = self.folder / "unbroken"
        flags = {"save_steps": self.epochs * STEPS_IN_EPOCH // 3, "save_total_limit": 1}
        start = Start(folder / "disks", folder / "notes", self.epochs, FIRST, "aa", flags, 0, is_unbroken=True)
        return self._launch(start), _samples(start.records())

    def _finish_at(self, step):
        start = self._plan_start(None)
        start.last_step = step
        weights = _weights(self._launch(start), step)
        self._follow(start)
        return weights

    def _cut_short(self, start):
        blow, victim = self.dice.choice(list(harm.BLOWS)), self.dice.randrange(len(start.seats))
        aimed = bool(start.cue) and self.dice.random() < 0.6
        delay = self.dice.uniform(0, 0.03 if aimed else 0.15 if start.cue else 0.6)
        ended = self._launch(start, partial(harm.strike, start, blow, victim, delay, aimed))
        self._follow(start)
        events, statuses = self.outcome.events, [rank.status for rank in ended]
        events[blow] += 1
        if statuses[victim] == -harm.BLOWS[blow]:
            # Only before train() may another signal than SIGKILL end a rank.
            assert harm.BLOWS[blow] == signal.SIGKILL or not start.records(), (start, ended)
            events["kills before the first step"] += not any("step" in record for record in start.records())
            events["kills in a save"] += bool(start.cue) and harm.is_saving(start)
        else:
            assert statuses == [0] * len(ended), (start, ended)
            (self.safe,) = {rank.result for rank in ended}
            assert self.safe == max(self.trained), "a signal must cost no step"
            assert not self._mirror_follows or self.mirror.newest_step() == self.safe, (
                "a stopped run must finish its upload"
            )

    def _follow(self, start, records=None):
        records = records or start.records()
        for began in {record["began"] for record in records if "began" in record}:
            assert began >= self.safe, f"{start} resumed from step {began}, although {self.safe} was committed"
            assert began <= max(self.trained, default=0), f"{start} resumed from the abandoned step {began}"
            self.outcome.events["resumes from a snapshot"] += any("snapshot" in record for record in records)
            self.vandal.abandon(self.before, after=began)
            self.outcome.repeated += sum(step > began for step in self.trained)
            self.trained = {step: samples for step, samples in self.trained.items() if step <= began}
        self.trained |= _samples(records)
        self.safe = max([self.safe, *(record.get("committed", 0) for record in records)])


def _weights(ended, step):
    assert all(rank.status == 0 for rank in ended), ended
    return wholes.put_together([rank.result[step] for rank in ended])


def _samples(records):
    """Ranks that split a model between them read the same share."""
    shares = defaultdict(set)
    for record in (record for record in records if "step" in record):
        shares[record["step"]].add((record["share"], *record["samples"]))
    return {step: sorted(index for _, *samples in found for index in samples) for step, found in shares.items()}
