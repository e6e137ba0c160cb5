"""This module makes runs that begin under the stock Trainer, and go on under ours."""

import contextlib
from functools import partial

import paddle
from paddlenlp import trainer as stock
from paddlenlp import transformers

from tests.kit import data, layouts, models, runs, wholes

UNIFIED = {"unified_checkpoint": True}
SHARDING_IO = {"save_sharded_model": True}
SAVED_AT, LAST = 1, 5  # an epoch has two steps


def unified(options):
    return UNIFIED | {"unified_checkpoint_config": options}


class PretrainedHalf(transformers.PretrainedModel):
    """Unified checkpoints take no other kind of model."""

    config_class = transformers.LlamaConfig

    def __init__(self, config=None):
        super().__init__(config or transformers.LlamaConfig())
        self.inner = models.Half()

    def forward(self, x, labels):
        return self.inner(x, labels)


def train(out, layout, source=None, **options):
    """Run the stock Trainer, or ours from `source`. The result has this rank's state at the start and each save."""

    class Keep(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            result.states = {"start": wholes.local_state(result.trainer)}

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step in saves
            if state.global_step in (SAVED_AT, LAST):
                result.states[state.global_step] = wholes.local_state(result.trainer)

    saves = options.pop("saves", () if source else (SAVED_AT,))
    defaults = layouts.SMOOTH | {"data": partial(data.Tokens, 24), "max_steps": LAST, "logging_steps": 1}
    defaults["warmup_steps"] = 0  # or the saved step would change no weight
    defaults |= {"init_seed": 5} if source else {"trainer": stock.Trainer, "arguments": stock.TrainingArguments}
    result = runs.build(out, callbacks=[Keep], **defaults | layout.options() | options)
    result.trainer.train(source)
    return result


def assert_goes_on(resumed, unbroken, step):
    """Assert that both runs have the same batches, rates and losses from `step` on."""
    assert resumed.first_step == step
    assert resumed.batches == [batch for batch in unbroken.batches if batch[0] >= step]
    assert resumed.steps == [entry for entry in unbroken.steps if entry[0] > step]
    assert [log for log in resumed.logs if log[0] > step] == [log for log in unbroken.logs if log[0] > step]


@contextlib.contextmanager
def generated_names(*, shifted=False):
    """Generate parameter names as a new process does. If `shifted`, each linear layer gets the next one's name."""
    with paddle.utils.unique_name.guard():
        for kind in ("linear", "column_parallel_lo_ra_linear") * shifted:
            paddle.utils.unique_name.generate(kind)
        yield
