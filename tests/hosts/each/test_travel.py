"""A checkpoint of one host resumes under another. HOST_PYTHONS has a line with the command of each other's Python."""

import os
import pickle
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.hosts.each import traveller
from tests.kit.runs import assert_close_tensors

OTHERS = [shlex.split(line) for line in os.environ.get("HOST_PYTHONS", "").splitlines()]


def assert_went_on(resumed, unbroken):
    """The hosts' kernels round differently. A lost generator would show in the dropout masks."""
    for name in traveller.MODELS:
        ours, theirs = resumed[name], unbroken[name]
        assert (ours["batches"], ours["steps"]) == (theirs["batches"][7:], theirs["steps"][7:])
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-6)
        assert_close_tensors(*({k: np.array(v) for k, v in each["tensors"].items()} for each in (ours, theirs)))


@pytest.mark.parametrize("python", OTHERS, ids=lambda words: Path(words[-1]).parts[-3])
def test_a_checkpoint_resumes_under_another_host_in_both_directions(tmp_path, python):
    begun_here = traveller.begin(tmp_path / "here")
    command = [*python, "-m", traveller.__name__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], timeout=200, check=True)
    finished_there, begun_there = pickle.loads((tmp_path / "results").read_bytes())
    assert_went_on(finished_there, begun_here)
    assert_went_on(traveller.finish(tmp_path / "there"), begun_there)
