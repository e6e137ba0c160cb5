"""A few starts of `make soak`."""

import pytest

from tests.kit.forks import in_new_process
from tests.soak.trial import KINDS, Trial


def soak(folder, kind):
    return Trial(folder, 1, 6, minutes=10, **KINDS[kind]).run()


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_is_struck_at_random_ends_as_the_unbroken_one(tmp_path, kind):
    outcome = in_new_process(soak, tmp_path, kind)
    assert sum(count for event, count in outcome.events.items() if event.startswith("SIG")) == 6
    assert outcome.events["changes of rank count"]
