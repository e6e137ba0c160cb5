"""Which node uploads which file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.mirror.shares import Holding, deal

pytestmark = pytest.mark.quick

CONTENTS = st.sets(st.sampled_from(["/weights", "/shard 0", "/shard 1", "/shard 2"]), min_size=1)


def holding(rank, contents, identity="new", sequence=2):
    files = {f"{key[1:]} of {rank}": key for key in contents} | {"config.json": "config.json"}
    return Holding(identity, (sequence, False), files, frozenset({"config.json"}))


@given(st.dictionaries(st.integers(0, 9), CONTENTS, min_size=1), st.dictionaries(st.integers(10, 12), CONTENTS))
def test_each_content_of_the_newest_save_is_sent_once_by_a_node_that_has_it(new, old):
    holdings = {rank: holding(rank, contents, "old", 1) for rank, contents in old.items()}
    holdings |= {rank: holding(rank, contents) for rank, contents in new.items()}
    dealt = deal(holdings, "token")
    assert dealt.keys() <= new.keys()
    sent = [holdings[rank].files[name] for rank, share in dealt.items() for name in share.files]
    assert sorted(sent) == sorted({"config.json"}.union(*new.values()))
    assert [(share.index, share.count) for share in dealt.values()] == [(at, len(dealt)) for at in range(len(dealt))]
    assert "config.json" in next(iter(dealt.values())).files


def test_a_download_goes_before_the_parts_that_it_stands_in_for():
    whole = Holding("joined", (2, True), {"model": "/weights", "optimizer": "/shard 0"}, frozenset())
    assert list(deal({0: holding(0, {"/shard 0"}), 1: whole}, "token")) == [1]
