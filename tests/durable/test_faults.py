"""Faults of the disk and of other jobs, on real ranks: all raise, none exits with 0, and nothing is lost."""

import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import paddle.distributed as dist
import pytest
from paddlenlp import trainer as stock

from paddle_resume import get_last_checkpoint
from paddle_resume.storage import lock
from tests.kit.forks import in_new_process, job
from tests.kit.runs import run
from tests.kit.stores import before

OPTIONS = {"max_steps": 2, "save_total_limit": 1, "sharding": "stage1", "checkpoint_timeout": 2}
NOBODY = 65534


def limit_file_size(out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))


def make_read_only(out):
    out.chmod(0o555)
    if os.geteuid() == 0:
        os.seteuid(NOBODY)  # permissions do not bind root


def fill_the_disk(out):
    with (out / "filler").open("wb", buffering=0) as file:
        file.write(bytes(1 << 21))


def end_the_writer(out):
    before("write", exit).start()


def never_deliver(out):
    before("write", lambda: time.sleep(60)).start()


# The rank that meets the fault, what brings it about, and what all ranks say.
FAULTS = {
    "write error": (1, limit_file_size, "File too large"),
    "read-only": (0, make_read_only, "Permission denied"),
    "full disk": (1, fill_the_disk, "No space left"),
    "dead writer": (1, end_the_writer, "SystemExit"),
    "silent rank": (1, never_deliver, "did not finish within 2 s"),
}


def meet(fault, out, background):
    """The fault strikes the run's last save."""
    victim, strike, _ = FAULTS[fault]

    class Strike(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            while state.global_step == 2 and get_last_checkpoint(out) is None:
                time.sleep(0.01)
            dist.barrier()
            if state.global_step == 2 and dist.get_rank() == victim:
                strike(out)
            dist.barrier()

    try:
        run(out, callbacks=[Strike], use_async_save=background, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        os.seteuid(os.getuid())


def faults(folder):
    found = {}
    for fault in FAULTS:
        for background in (False, True):
            out = folder / f"{fault}-{background}"
            out.mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "none", out]
            if fault == "full disk" and subprocess.run(mount, check=False).returncode:
                continue
            try:
                ended = job(2, partial(meet, fault, out, background), timeout=30)
                found[fault, background] = ended, get_last_checkpoint(out, verify=True), list(out.glob("checkpoint-*"))
            finally:
                if fault == "full disk":
                    subprocess.run(["umount", out], check=True)
    return found | {"unwritable": job(2, partial(unwritable, folder / "unwritable")), "jobs": two_jobs(folder / "jobs")}


def unwritable(out):
    out.mkdir(exist_ok=True)

    class Watch(stock.TrainerCallback):
        def on_init_end(self, args, state, control, **kwargs):
            make_read_only(out)

        def on_step_begin(self, args, state, control, **kwargs):
            raise AssertionError("training began")

    try:
        run(out, callbacks=[Watch], **OPTIONS)
    finally:
        os.seteuid(os.getuid())


def two_jobs(out):
    """The first job hangs in its second step, with a loader's worker that outlives it."""
    lock.PATIENCE_SECONDS = 0.2
    found = {}

    class Hang(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            (out / ".lock").read_bytes()  # as a backup of the folder would
            time.sleep(120 * (state.global_step == 2))

    def resume():
        return run(out, "auto", **OPTIONS).first_step

    def meanwhile(pids):
        deadline = time.monotonic() + 60
        while get_last_checkpoint(out) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        found["second"] = job(2, resume)
        os.kill(pids[0], signal.SIGKILL)
        found["restart"] = job(2, resume)
        os.killpg(pids[0], signal.SIGKILL)

    job(1, lambda: run(out, callbacks=[Hang], dataloader_num_workers=1, **OPTIONS), meanwhile=meanwhile)
    return found | {"left": os.listdir(out)}


@pytest.fixture(scope="module")
def found():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        return in_new_process(faults, Path(folder))


def assert_all_raised(ranks, message):
    for rank in ranks:
        assert rank.status == 1
        assert re.match(f"SaveError: .*{message}", rank.result), rank.result


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_save_ends_every_rank_with_an_error(found, fault, background):
    if fault == "full disk" and (fault, background) not in found:
        pytest.skip("needs the right to mount a small tmpfs")
    ranks, newest, folders = found[fault, background]
    assert_all_raised(ranks, FAULTS[fault][2])
    assert [folder.name for folder in folders] == [os.path.basename(newest)] == ["checkpoint-1"]


def test_an_unwritable_output_dir_is_reported_before_the_first_step(found):
    assert_all_raised(found["unwritable"], "Cannot write to .*Permission denied")


def test_a_second_job_is_refused_and_a_killed_one_blocks_nobody(found):
    assert_all_raised(found["jobs"]["second"], r"Another job \('process \d+ on ")
    assert [(rank.status, rank.result) for rank in found["jobs"]["restart"]] == [(0, 1)] * 2
    assert found["jobs"]["left"] == ["checkpoint-2"]
