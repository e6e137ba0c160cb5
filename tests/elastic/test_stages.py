"""A second stage and a larger vocabulary start from the right tensors on real ranks, whichever layout saved them."""

from functools import partial

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from tests.kit import llms, runs, stocks
from tests.kit.forks import attempt, on_ranks
from tests.kit.layouts import LAYOUTS, train, trained, whole
from tests.kit.parallel_models import Cast

ALLOWED = {"allow_grown_tensors": True, "max_steps": 3, "save_steps": 3}


class Words(nn.Layer):
    """This language model has bfloat16 weights, and computes in float32."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = self.create_parameter([vocab_size, 7])
        self.head = Cast(7, vocab_size)
        self.to(dtype="bfloat16")

    def forward(self, input_ids, labels):
        with paddle.amp.auto_cast(False):
            logits = self.head(nn.functional.embedding(input_ids, self.embedding.astype("float32")))
            return nn.functional.cross_entropy(logits, labels), logits


MODELS = {
    "untied": (partial(llms.llama, num_hidden_layers=1, **llms.FUSED), {}),
    "tied": (partial(llms.qwen2, tie_word_embeddings=True), {}),
    "bf16": (Words, {"bf16": True, "fp16_opt_level": "O2"}),
}


def _build(kind, size, frozen):
    paddle.seed(size + 1)
    model = MODELS[kind][0](vocab_size=size)
    for name, parameter in model.named_parameters():
        parameter.trainable = not (frozen and frozen in name)
    return model


def options_for(kind, size, frozen=""):
    return {"model": partial(_build, kind, size, frozen)} | MODELS[kind][1]


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory):
    """Return a function that gives a run with 32 words, and its whole tensors at step 2."""
    known = {}

    def get(kind, layout):
        if (kind, layout) not in known:
            folder = tmp_path_factory.mktemp("first")
            results = trained(LAYOUTS[layout], folder, max_steps=2, **options_for(kind, 32))
            known[kind, layout] = folder, whole(results, 2)
        return known[kind, layout]

    return get


def expected(saved, initial):
    """Put each saved array at the start of the initial weight, of that weight in float32, or of zeros."""
    tensors = {}
    for key, array in saved.items():
        name, _, slot = key.partition("/")
        start = initial[name].copy()
        if slot == "master":
            start = start.view(ml_dtypes.bfloat16).astype("float32")
        elif slot:
            start = np.zeros(array.shape if "pow" in slot else start.shape, array.dtype)
        start[tuple(map(slice, array.shape))] = array
        tensors[key] = start
    return tensors


def weights_in(tensors):
    return {name: array for name, array in tensors.items() if "/" not in name}


def _grow(layout, out, source, options):
    results = {
        "fresh": train(out / "fresh", layout, max_steps=1, **options),
        "resumed": train(out / "resumed", layout, source, **ALLOWED | options),
        "initialised": train(out / "second", layout, init_from=str(source), **ALLOWED | options),
        "weights": train(out / "weights", layout, source, ignore_load_lr_and_optim=True, **ALLOWED | options),
    }
    return results | {"refusal": attempt(lambda: train(out / "refused", layout, source, **options))}


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kind", "saved_on", "layout", "size"),
    [
        ("untied", "tensor", "tensor", 42),
        ("untied", "tensor", "split_param", 41),
        ("tied", "pipeline", "pipeline", 42),
        ("bf16", "stage 2", "stage 3", 41),
        long("untied", "tensor", "one process", 41),
        long("untied", "one process", "tensor", 70),  # the second rank has only new rows
        long("untied", "stage 3", "tensor x split_param", 42),
        long("untied", "tensor", "stage 1, fusion and overlap", 41),
        long("untied", "tensor", "data", 41),
        long("tied", "pipeline", "tensor", 42),
        long("tied", "one process", "tensor x pipeline", 42),
        long("bf16", "stage 2", "stage 2", 41),
        long("bf16", "stage 2", "stage 1", 41),
        long("bf16", "stage 2", "split_param", 41),
    ],
)
def test_old_rows_are_the_saved_ones_and_new_rows_the_initial_ones(tmp_path, first_stage, kind, saved_on, layout, size):
    (source, saved), layout = first_stage(kind, saved_on), LAYOUTS[layout]
    reports = on_ranks(layout.ranks, _grow, layout, tmp_path, source, options_for(kind, size))
    results = {key: [report[key] for report in reports] for key in reports[0]}
    wanted = expected(saved, whole(results["fresh"], "start"))
    assert any(wanted[name].shape != saved[name].shape for name in saved)
    runs.assert_same_tensors(whole(results["resumed"], "start"), wanted)
    runs.assert_same_tensors(whole(results["initialised"], "start"), wanted)
    runs.assert_same_tensors(weights_in(whole(results["weights"], "start")), weights_in(wanted))
    assert [results[key][0].first_step for key in ("resumed", "initialised")] == [2, 0]
    assert all("pass --allow_grown_tensors true" in error for error in results["refusal"])
    for key, steps in ("resumed", 3), ("initialised", 5):
        counts = [float(array[0]) for name, array in whole(results[key], 3).items() if "beta1_pow" in name]
        assert counts == pytest.approx([0.9 ** (steps + 1)] * len(counts)), "Paddle counts the next step"


def _stock_then_ours(layout, out, flags):
    saved = stocks.train(out / "stock", layout, **options_for("untied", 32) | flags)
    options = options_for("untied", 42)
    fresh = train(out / "fresh", layout, max_steps=1, **options)
    return saved, fresh, train(out / "second", layout, init_from=f"{out / 'stock'}/", **ALLOWED | options)


@pytest.mark.parametrize("flags", [{}, long(stocks.UNIFIED)], ids=["default", "unified"])
def test_a_stock_checkpoint_in_tensor_parallel_parts_begins_a_stage_with_more_words(tmp_path, flags):
    saved, fresh, second = zip(*on_ranks(2, _stock_then_ours, LAYOUTS["tensor"], tmp_path, flags), strict=True)
    runs.assert_same_tensors(whole(second, "start"), expected(whole(saved, stocks.SAVED_AT), whole(fresh, "start")))


def _on_own_disks(layout, out):
    out, options = out / f"node-{dist.get_rank()}", options_for("untied", 42) | {"save_on_each_node": True}
    saved = train(out / "first", layout, max_steps=2, **options | options_for("untied", 32))
    fresh = train(out / "fresh", layout, max_steps=1, **options)
    return saved, fresh, train(out / "second", layout, init_from=str(out / "first"), **ALLOWED | options)


@pytest.mark.long
def test_rows_that_move_to_another_rank_are_fetched_from_its_disk(tmp_path):
    saved, fresh, second = zip(*on_ranks(2, _on_own_disks, LAYOUTS["tensor"], tmp_path), strict=True)
    runs.assert_same_tensors(whole(second, "start"), expected(whole(saved, 2), whole(fresh, "start")))


class WithoutFrozen(runs.Trainer):
    """Paddle's split_param takes no frozen parameter."""

    def create_optimizer(self, lr_scheduler=None):
        self.set_optimizer_grouped_parameters([each for each in self.model.parameters() if each.trainable])
        return super().create_optimizer(lr_scheduler)


def _freeze_others(layout, out):
    options = {"max_steps": 2, "trainer": WithoutFrozen if layout == LAYOUTS["split_param"] else runs.Trainer}
    first = train(out / "first", layout, **options | options_for("untied", 32, "embed_tokens"))
    options |= options_for("untied", 32, "lm_head")
    second = train(out / "second", layout, init_from=str(out / "first"), **options)
    errors = [
        attempt(partial(train, out / "third", layout, init_from=path, **options))
        for path in (str(out / "first") * dist.get_rank(), str(out / "absent"))
    ]
    return first, second, errors


@pytest.mark.parametrize("layout", ["stage 2", long("split_param"), long("stage 1"), long("data")])
def test_a_second_stage_may_train_other_parameters(tmp_path, layout):
    layout = LAYOUTS[layout]
    first, second, errors = zip(*on_ranks(layout.ranks, _freeze_others, layout, tmp_path), strict=True)
    saved, start, end = whole(first, 2), whole(second, "start"), whole(second, 2)
    runs.assert_same_tensors(start, {key: each for key, each in saved.items() if "lm_head.weight/" not in key})
    assert end["lm_head.weight"].tobytes() == saved["lm_head.weight"].tobytes()
    assert end["llama.embed_tokens.weight/beta1_pow_acc"] == pytest.approx(0.9**3)
    assert end["llama.norm.weight/beta1_pow_acc"] == pytest.approx(0.9**5)
    for disagreement, absence in errors:
        assert "The ranks disagree on --init_from" in disagreement
        assert absence.startswith("CheckpointNotFoundError: --init_from")
