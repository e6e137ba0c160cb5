"""A job refuses a file system that cannot commit, and copes with one that caches look-ups."""

import errno
import os
from pathlib import Path

import paddle.distributed as dist
import pytest

from paddle_resume import (
    SaveError,
    ShardingIO,
)
from tests.kit import models
from tests.kit.forks import on_ranks
from tests.kit.preempting import at
from tests.kit.runs import names_in, run


def test_a_file_system_that_cannot_rename_folders_is_refused_before_the_first_step(tmp_path, monkeypatch):
    rename = os.rename

    def like_a_flat_bucket(old, new):
        if os.path.isdir(old) and os.listdir(old):
            raise OSError(errno.EMFILE, "Too many open files")
        rename(old, new)

    monkeypatch.setattr(os, "rename", like_a_flat_bucket)
    with pytest.raises(SaveError, match=r"cannot rename a folder.*--checkpoint_mirror"):
        run(tmp_path, callbacks=[at("on_step_begin", 0, pytest.fail)])
    assert names_in(tmp_path) == []


def save_behind_a_lookup_cache(out):
    """As on NFS, rank 1 takes a name for absent until it has listed the folder above."""
    listed, real_stat, real_listdir = set(), os.stat, os.listdir

    def stat(path, *args, **kwargs):
        if str(path).startswith(str(out)) and out.parent not in listed:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return real_stat(path, *args, **kwargs)

    dist.init_parallel_env()
    io = ShardingIO(models.Smooth())
    if dist.get_rank():
        os.stat, os.listdir = stat, lambda path: (listed.add(Path(path)), real_listdir(path))[1]
    return io.save(out, 1).name


def test_a_rank_that_remembers_the_folder_as_absent_looks_again(tmp_path):
    assert on_ranks(2, save_behind_a_lookup_cache, tmp_path / "out") == ["checkpoint-1"] * 2
