"""On each host, a second stage with a larger vocabulary starts from the first one's rows and moments."""

from functools import partial

import numpy as np

from tests.kit import data, hosted, models, runs


def llama(words):
    model = models.llama()
    model.config.vocab_size = words
    return type(model)(model.config)


def test_a_second_stage_with_more_words(tmp_path):
    start = {}

    class Keep(hosted.stock.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
            start.update(runs.weights_of(model) | runs.moments_of(model, optimizer))

    first = runs.run(tmp_path / "one", model=partial(llama, 32), data=data.Tokens, max_steps=3)
    options = {"model": partial(llama, 40), "data": data.Tokens, "max_steps": 2, "init_seed": 1}
    initial = runs.weights_of(runs.build(tmp_path / "two", **options).trainer.model)
    flags = {"init_from": str(tmp_path / "one"), "allow_grown_tensors": True}
    second = runs.run(tmp_path / "two", "auto", callbacks=[Keep], **options | flags)
    assert [step for step, *_ in second.steps] == [1, 2]
    assert first.moments
    for name, saved in (first.weights | first.moments).items():
        expected = initial[name].copy() if name in initial else np.zeros_like(start[name])
        expected[tuple(map(slice, saved.shape))] = saved
        np.testing.assert_array_equal(start[name], expected, name)
