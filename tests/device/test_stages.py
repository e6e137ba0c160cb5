"""Tensors that have grown are filled on a device too."""

import pytest

pytest.importorskip("paddlenlp", reason="its helpers build PaddleNLP's models")

from tests.elastic.test_stages import ALLOWED, expected, options_for
from tests.kit import runs
from tests.kit.forks import on_ranks
from tests.kit.layouts import LAYOUTS, train, whole


def _two_stages(layout, out):
    saved = train(out / "first", layout, max_steps=2, **options_for("untied", 32))
    options = options_for("untied", 4200)  # the new tensors are too large to pass as small ones
    fresh = train(out / "fresh", layout, max_steps=1, **options)
    return saved, fresh, train(out / "second", layout, init_from=str(out / "first"), **ALLOWED | options)


def test_old_rows_are_the_saved_ones_and_new_rows_the_initial_ones(tmp_path):
    saved, fresh, second = zip(*on_ranks(1, _two_stages, LAYOUTS["one process"], tmp_path), strict=True)
    runs.assert_same_tensors(whole(second, "start"), expected(whole(saved, 2), whole(fresh, "start")))
