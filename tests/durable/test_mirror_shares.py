"""Which node uploads which file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.storage.upload_queue import NodeFiles, share_out

pytestmark = pytest.mark.quick

CONTENTS = st.sets(st.sampled_from(["/weights", "/shard 0", "/shard 1", "/shard 2"]), min_size=1)


def node_files(rank, contents, identity="new", sequence=2):
    files = {f"{key[1:]} of {rank}": key for key in contents} | {"config.json": "config.json"}
    return NodeFiles(identity, (sequence, False), files, frozenset({"config.json"}))


@given(st.dictionaries(st.integers(0, 9), CONTENTS, min_size=1), st.dictionaries(st.integers(10, 12), CONTENTS))
def test_each_content_of_the_newest_save_is_sent_once_by_a_node_that_has_it(new, old):
    held = {rank: node_files(rank, contents, "old", 1) for rank, contents in old.items()}
    held |= {rank: node_files(rank, contents) for rank, contents in new.items()}
    shares = share_out(held, "token")
    assert shares.keys() <= new.keys()
    sent = [held[rank].files[name] for rank, share in shares.items() for name in share.files]
    assert sorted(sent) == sorted({"config.json"}.union(*new.values()))
    assert [(share.index, share.count) for share in shares.values()] == [(at, len(shares)) for at in range(len(shares))]
    assert "config.json" in next(iter(shares.values())).files


def test_a_download_goes_before_the_parts_that_it_stands_in_for():
    whole = NodeFiles("joined", (2, True), {"model": "/weights", "optimizer": "/shard 0"}, frozenset())
    assert list(share_out({0: node_files(0, {"/shard 0"}), 1: whole}, "token")) == [1]
