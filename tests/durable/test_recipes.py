"""The recipes for Slurm and Kubernetes. Slurm's commands and the resolver are stand-ins, and the launcher is real."""

import json
import os
import shutil

import pytest
import yaml

from paddle_resume import Diverged
from paddle_resume.cpu_fleet import free_port
from tests.kit.shells import EXAMPLES, LATE_LISTENER, program, readable_by_others, started, wait_until

SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then printf 'node1\\nnode2\\n'; else echo "$*" >>calls; fi
"""
GETENT = '#!/bin/bash\n[[ $2 == node? ]] && echo "${ADDRESS:-127.0.0.1${2#node}}     STREAM $2"\n'
# As srun does, it runs one task on each node, and exits with their highest status.
SRUN = """#!/bin/bash
[[ ! $STATUS ]] || exit $STATUS
while [[ $1 == -* ]]; do shift; done
SLURMD_NODENAME=node2 "$@" &
SLURMD_NODENAME=node1 "$@"
first=$?
wait $!
exit $(($? > first ? $? : first))
"""
RECORDER = """
import json, os, pathlib, sys

rank, endpoint = os.environ["PADDLE_TRAINER_ID"], os.environ["PADDLE_CURRENT_ENDPOINT"]
pathlib.Path(f"rank-{rank}").write_text(json.dumps([endpoint.partition(":")[0], *sys.argv[1:3]]))
"""


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "llm_examples").symlink_to(EXAMPLES)
    return tmp_path


@pytest.fixture
def sbatch(clone):
    """Return a function that runs the batch script once, and returns its status and whether it requeued the job."""
    (clone / "bin").mkdir()
    for name, text in {"scontrol": SCONTROL, "getent": GETENT, "srun": SRUN}.items():
        program(clone / "bin" / name, text)
    # Slurm runs a copy, which cannot find files by its own path.
    script = shutil.copy(EXAMPLES / "slurm.sbatch", clone / "bin/slurm_script")
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "node[1-2]", "POD_IP": ""}
    job |= {"PATH": f"{clone}/bin:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}

    def run(*words, **variables):
        (clone / "calls").write_text("")
        with started(clone, [script, *words], **job | variables) as process:
            return process.wait(120), (clone / "calls").read_text() == "requeue 7\n"

    return run


def test_slurm_starts_one_job_on_nodes_that_it_knows_by_name(clone, sbatch):
    (clone / "train.py").write_text(RECORDER)
    assert sbatch("train.py", "--output_dir", "my $run", A_KEY="dummy-key-of-this-test") == (0, False)
    ranks = [json.loads((clone / f"rank-{rank}").read_text()) for rank in range(2)]
    assert ranks == [[address, "--output_dir", "my $run"] for address in ("127.0.0.11", "127.0.0.12")]
    assert readable_by_others(clone, "dummy-key-of-this-test") == []


def test_slurm_requeues_every_stop_and_a_limited_number_of_crashes_in_a_row(sbatch):
    statuses = [1, 137, 75, 75, 75, 1, 1, 1]
    ends = [
        sbatch("train.py", STATUS=str(status), MAX_RESTARTS="2", SLURM_RESTART_COUNT=str(count))
        for count, status in enumerate(statuses)
    ]
    assert ends == list(zip(statuses, [True] * 7 + [False], strict=True))


def test_slurm_does_not_requeue_a_run_that_has_diverged(sbatch):
    assert sbatch("train.py", STATUS=str(Diverged.STATUS)) == (Diverged.STATUS, False)


def test_slurm_refuses_a_master_that_other_nodes_cannot_reach(clone, sbatch):
    assert sbatch("train.py", ADDRESS="127.0.1.1", STATUS="75") == (2, False)
    assert "node1 resolves to no IPv4 address" in (clone / "output").read_text()


def test_the_pods_command_answers_sigterm_with_a_status_that_is_no_failure(clone):
    job = yaml.safe_load((EXAMPLES / "kubernetes.yaml").read_text())["spec"]
    (container,) = job["template"]["spec"]["containers"]
    rule, diverged = job["podFailurePolicy"]["rules"]
    assert (diverged["action"], diverged["onExitCodes"]["values"]) == ("FailJob", [Diverged.STATUS])
    (clone / "train.py").write_text(LATE_LISTENER)
    with started(clone, container["command"]) as process:
        wait_until((clone / "started").exists, process)
        process.terminate()
        (clone / "signalled").touch()
        assert [process.wait(100)] == rule["onExitCodes"]["values"]
    *_, words = json.loads((clone / "heard").read_text())
    assert words[words.index("--output_dir") + 1].startswith(container["volumeMounts"][0]["mountPath"] + "/")
    assert words[-4:] == ["--resume_from_checkpoint", "auto", "--save_on_signal", "true"]
