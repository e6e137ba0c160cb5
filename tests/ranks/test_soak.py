"""A few starts of `make soak`."""

import pytest

from tests.kit.forks import in_new_process
from tests.soak.trial import Trial


def soak(folder, own_disks):
    return Trial(folder, 1, 6, own_disks=own_disks, minutes=10).run()


@pytest.mark.long
@pytest.mark.parametrize("own_disks", [False, True])
def test_a_run_that_is_struck_at_random_ends_as_the_unbroken_one(tmp_path, own_disks):
    outcome = in_new_process(soak, tmp_path, own_disks)
    assert sum(count for event, count in outcome.events.items() if event.startswith("SIG")) == 6
    assert outcome.events["changes of rank count"]
