"""Whatever happens in a run's folder, the checkpoint that a user would want is kept, and not passed over in silence.

The model is a tree of saves, each of which knows its parent. The product has only the folder.
"""

import contextlib
import errno
import itertools
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from safetensors.numpy import load_file

from paddle_resume import CheckpointNotFoundError, DamagedCheckpointError, UnreadableCheckpointError
from paddle_resume.manager import CheckpointManager, Retention
from paddle_resume.storage import FolderStore
from tests.kit import command
from tests.kit.files import flip_bit
from tests.kit.stores import Job

pytestmark = pytest.mark.quick

WEIGHTS = "model-00001-of-00001.safetensors"
LIMITS = st.integers(1, 3)


@dataclass(eq=False)
class Save:
    number: int  # its weight holds this
    step: int
    parent: "Save | None"
    is_finite: bool = True
    is_damaged: bool = False
    is_foreign: bool = False

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.out = self.root / "out"
        self.numbers = itertools.count(1)
        self.saves = {}
        self.warnings = []
        self.handler = logging.Handler(logging.WARNING)
        self.handler.emit = lambda record: self.warnings.append(record.getMessage())
        logging.getLogger("PaddleNLP.paddle_resume").addHandler(self.handler)
        # The clock stands still, so that times never decide, and every replay of an example is the same.
        self.patches = contextlib.ExitStack()
        for name in ("os.fsync", "paddle_resume.storage.folder.now", "tests.kit.stores.now"):
            self.patches.enter_context(mock.patch(name, return_value="2020-01-01T00:00:00+00:00"))
        self.job = Job(self.out)
        self.head = None  # the save that the user last made, or last went back to
        self.live = None  # the save that the running job's state comes from

    def teardown(self):
        self.patches.close()
        logging.getLogger("PaddleNLP.paddle_resume").removeHandler(self.handler)
        shutil.rmtree(self.root)

    def held(self, pattern="checkpoint-*"):
        """The saves in the folder, each with its path. A side file tells which it is."""
        marks = sorted(self.out.glob(f"{pattern}/number"))
        found = [(self.saves[int(mark.read_text())], mark.parent) for mark in marks]
        return {save: path for save, path in found if pattern == "*" or path.name == f"checkpoint-{save.step}"}

    def wanted(self):
        held = self.held()
        return next(
            (save for save in self.head.line() if save in held and save.is_finite and not save.is_damaged), None
        )

    def has_dangling_link(self):
        return any(not path.exists() for path in self.out.iterdir())

    def make(self, job, step, parent, **facts):
        save = Save(next(self.numbers), step, parent, **facts)
        self.saves[save.number] = save
        return save, job.save(step, [save.number, 0 if save.is_finite else np.nan], {"number": str(save.number)})

    @initialize(count=st.integers(1, 5))
    def first_saves(self, count):
        for _ in range(count):
            self.save(2, True, 5)

    @rule(steps=st.integers(1, 2), is_finite=st.sampled_from([True, True, False]), limit=LIMITS)
    def save(self, steps, is_finite, limit):
        name = f"checkpoint-{(self.live.step if self.live else 0) + steps}"
        if (self.out / name).is_symlink():
            (self.out / name).unlink()
        self.head = self.live = self.make(self.job, int(name[11:]), self.live, is_finite=is_finite)[0]
        finite = [save for save in self.head.line() if save in self.held() and save.is_finite]
        announced = command.run("prune", self.out, "--keep", limit, "--json").json.get("delete")
        before = set(self.out.iterdir())
        CheckpointManager(FolderStore(self.out)).rotate(Retention(limit))
        if is_finite and not self.has_dangling_link():
            assert set(map(Path, announced)) == before - set(self.out.iterdir()), "prune and rotation disagree"
        self.job.store.update_resume_note()
        held = self.held()
        assert self.head in held
        assert not finite or finite[0] in held, "the newest finite checkpoint was deleted"
        if is_finite:
            counted = [save for save in held if not (save.is_damaged or save.is_foreign or held[save].is_symlink())]
            lost = [save for save in finite if save not in held]
            assert not lost or set(counted) <= set(self.head.line()), "an abandoned checkpoint outlived an ancestor"

    @rule(limit=LIMITS)
    def prune(self, limit):
        wanted = self.wanted()
        command.run("prune", self.out, "--keep", limit, "--yes")
        assert self.wanted() is wanted

    @rule(read_errors=st.sampled_from([0, 0, 1, 1000]), first_error=st.integers(0, 8))
    def restart_with_auto(self, read_errors, first_error):
        wanted, held = self.wanted(), self.held()
        manager, noted = CheckpointManager(FolderStore(self.out)), set(self.out.glob("*/DAMAGED.txt"))
        self.warnings.clear()
        try:
            with self.failing_reads(first_error, read_errors):
                info = manager.choose(lambda each: manager.verify(each, thorough=True), manager.candidates())
        except UnreadableCheckpointError:
            assert read_errors or self.has_dangling_link()
            return
        except (DamagedCheckpointError, CheckpointNotFoundError):
            assert wanted is None
            return
        finally:
            for note in set(self.out.glob("*/DAMAGED.txt")) - noted:
                assert self.saves[int((note.parent / "number").read_text())].is_damaged, "a read error is no damage"
        chosen = self.saves[int(load_file(info.path / WEIGHTS)["weight"][0])]
        for save in itertools.takewhile(lambda save: save is not chosen, self.head.line()):
            assert save not in held or any(held[save].name in warning for warning in self.warnings), "not a word"
        # Only a checkpoint that cannot be read, and whose step is behind, may be passed over although it is intact.
        assert wanted in (None, chosen) or (read_errors and wanted.step <= chosen.step)
        if not read_errors:
            assert command.ok("latest", self.out)["path"] == str(info.path)
        self.job, self.live = Job(self.out, info), chosen
        chosen.is_foreign = False

    @contextlib.contextmanager
    def failing_reads(self, first, count):
        opened, real = itertools.count(), Path.open

        def failing(path, mode="r", *args, **kwargs):
            if mode == "rb" and first <= next(opened) < first + count:
                raise OSError(errno.EIO, "Input/output error")
            return real(path, mode, *args, **kwargs)

        with mock.patch.object(Path, "open", failing):
            yield

    @precondition(lambda self: any(not save.is_damaged for save in self.held()))
    @rule(data=st.data())
    def go_back(self, data):
        held = self.held()
        save = data.draw(st.sampled_from([save for save in held if not save.is_damaged]))
        self.job = Job(self.out, FolderStore(self.out).get(held[save].name), by_hand=True)
        self.head = self.live = save
        save.is_foreign = False

    @rule(step=st.integers(1, 12), saves=st.integers(1, 3), how=st.sampled_from(["copy", "link", "dangling link"]))
    def bring_in_another_runs_checkpoint(self, step, saves, how):
        job = Job(Path(tempfile.mkdtemp(dir=self.root)))
        job.store.sequence = 50 * saves
        for _ in range(saves):
            save, path = self.make(job, step, None, is_foreign=True)
        target = self.out / path.name
        if target.is_symlink() or target.exists() or how == "dangling link":
            del self.saves[save.number]
        if not (target.is_symlink() or target.exists()):
            shutil.copytree(path, target) if how == "copy" else target.symlink_to(path if how == "link" else "nowhere")
            save.is_foreign = how == "copy"
        for earlier in range(1, saves):
            del self.saves[save.number - earlier]

    @rule(data=st.data(), step=st.integers(1, 12))
    def copy_under_another_name(self, data, step):
        sources, target = list(self.held().values()), self.out / f"checkpoint-{100 + step}"
        if sources and not target.exists():
            shutil.copytree(data.draw(st.sampled_from(sources)), target)

    @rule(data=st.data(), deletes=st.booleans())
    def damage(self, data, deletes):
        if intact := [save for save in self.held() if not save.is_damaged]:
            save = data.draw(st.sampled_from(intact))
            save.is_damaged = True
            for mark in self.out.glob("checkpoint-*/number"):
                if int(mark.read_text()) == save.number:
                    (mark.parent / WEIGHTS).unlink() if deletes else flip_bit(mark.parent / WEIGHTS, -1)

    @invariant()
    def another_runs_checkpoint_is_never_deleted(self):
        assert {save for save in self.saves.values() if save.is_foreign} <= self.held("*").keys()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)), stateful_step_count=25)
