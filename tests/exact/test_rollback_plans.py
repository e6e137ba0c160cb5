"""The steps that a rollback skips are checked against plain sets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.core.rollbacks import Rollback, last_trained, steps_to_skip

pytestmark = pytest.mark.quick
STEPS = st.integers(1, 40)
INTERVALS = st.lists(st.tuples(STEPS, STEPS).map(sorted), max_size=6)


def covered(intervals):
    return {step for first, last in intervals for step in range(first, last + 1)}


@given(STEPS, INTERVALS)
def test_the_last_trained_step_is_the_highest_that_no_interval_covers(step, intervals):
    assert last_trained(step, intervals) == max(set(range(step + 1)) - covered(intervals))


@given(STEPS, INTERVALS, st.integers(0, 5), st.integers(2, 8))
def test_a_rollback_skips_the_culprit_and_its_margin_and_few_other_steps(culprit, intervals, margin, most):
    first, last = steps_to_skip(culprit, [Rollback(1, "", *each) for each in intervals], margin, most)
    skipped = set(range(first, last + 1))
    assert first >= 1
    assert skipped >= set(range(max(culprit - margin, 1), culprit + margin + 1))
    assert len(skipped - covered(intervals)) <= 1 + 2 * (
        max(margin, most) if culprit - 1 in covered(intervals) else margin
    )
