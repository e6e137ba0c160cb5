"""The end of an epoch that was resumed with other batches: every batch of it must still reach a step."""

import copy
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from paddle_resume.data.cursor import Batches, Batching, Cursor
from paddle_resume.data.orders import ORDERS, described

# In the order of data that we cannot index: an unfinished last step is filled if it has more samples than this.
_FILL_OVER = "fill_over"


def refitted(cursor: Cursor, batching: Batching) -> Cursor:
    """`cursor`, with an epoch that ends in a whole step."""
    if cursor.kind in ORDERS:
        return replace(cursor, order=described(cursor.order).refitted(cursor.samples, batching).describe())
    return replace(cursor, order=cursor.order | {_FILL_OVER: 0}) if cursor.order else cursor


def like_before(cursor: Cursor, before: Batching) -> Cursor:
    """For a stream's global batch in other parts: its end makes a step if it would have made one before."""
    if not cursor.order:
        return cursor
    return replace(cursor, order={_FILL_OVER: before.global_batch - before.width} | cursor.order)


def fills(cursor: Cursor, batching: Batching) -> bool:
    return _FILL_OVER in cursor.order and not batching.drop_last


def filled(batches: Batches, cursor: Cursor, batching: Batching) -> Batches:
    """`batches` from `cursor` on. If they end inside a step, that step's batches are repeated to complete it."""
    fill_over, step_began_at = cursor.order[_FILL_OVER], cursor.samples
    step: list[Any] = []
    with closing(batches):
        for batch, cursor in batches:
            step.append(copy.copy(batch))  # the loop takes the labels out of what it gets
            yield batch, cursor
            if len(step) == batching.accumulation:
                step, step_began_at = [], cursor.samples
    if cursor.samples - step_began_at > fill_over:
        for batch in islice(cycle(step), batching.accumulation - len(step)):
            yield copy.copy(batch), cursor
