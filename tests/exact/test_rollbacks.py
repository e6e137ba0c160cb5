"""A run that is rolled back ends bit for bit where a run ends that skips the same steps from its start."""

import functools

import numpy as np
import pytest

from paddle_resume import CheckpointError, Trainer, get_last_checkpoint
from tests.kit import data, evaluating, layouts, llms, models, runs
from tests.kit.diverging import NAN, assert_heals, assert_same_end, harmed, stopped
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.scaling import scaled

LONG = {"num_train_epochs": 4, "save_steps": 4}  # 24 steps
SPIKES = {"spike_window": 6, "spike_threshold": 30}


class Poisoned(data.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] * np.float32(NAN if index == 17 else 1)}


def test_a_bad_sample_is_skipped_in_each_epoch_as_by_the_stock_trainer(tmp_path):
    options = {"data": Poisoned, "sampler": "paddle", "num_train_epochs": 3, "model": models.Smooth}
    clean = runs.run_stock(tmp_path / "clean", **options | {"data": data.Points})
    bad = [done + 1 for done, batch in clean.batches if 17 in batch]
    oracle = runs.run_stock(tmp_path / "oracle", skip_data_intervals=[[step, step] for step in bad], **options)
    healed = runs.run(tmp_path / "out", on_divergence="rollback", **options)
    assert_same_end(healed, oracle)
    assert len(bad) == 3
    for count, step in enumerate(bad, 1):
        assert runs.warned(healed, f"ROLLBACK {count} of at most 5", "the loss was nan", f"skipping step {step}.")
    assert healed.trainer.args.skip_data_intervals is None


@pytest.mark.parametrize(
    ("trainer", "skipped", "flags"),
    [
        pytest.param(harmed({11: NAN}), [[11, 11]], {}, id="NaN"),
        pytest.param(harmed({11: float("inf")}), [[11, 11]], {"use_async_save": True}, id="infinity"),
        pytest.param(harmed({14: 1e4}), [[14, 14]], SPIKES, id="a spike, after an epoch's end"),
        pytest.param(harmed({12: NAN, 19: NAN}), [[12, 12], [19, 19]], {}, id="a step that would be saved"),
        pytest.param(harmed({24: NAN}), [[24, 24]], {}, id="the last step"),
        pytest.param(harmed(gradients=[12]), [[12, 12]], {}, id="gradients, with a finite loss"),
        pytest.param(harmed(gradients=[24]), [[24, 24]], {}, id="the last update"),
        pytest.param(harmed({10: NAN, 13: NAN}), [[8, 15]], {"rollback_margin": 2}, id="a margin widens no sooner"),
        pytest.param(harmed({10: NAN, 11: NAN}), [[10, 11]], {}, id="two in a row"),
        pytest.param(harmed(dict.fromkeys([10, 11, 12, 13], NAN)), [[9, 13]], {}, id="a burst widens the skip"),
        pytest.param(harmed({14: NAN}), [[11, 17]], {"rollback_margin": 3}, id="a margin"),
        pytest.param(harmed({6: NAN}), [[5, 9]], {"rollback_margin": 3}, id="a margin ends at the oldest checkpoint"),
    ],
)
def test_a_rollback_skips_the_offending_steps(tmp_path, trainer, skipped, flags):
    assert_heals(tmp_path, skipped, trainer, flags, **LONG)


class Ruins(stock.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 12:
            model.last.bias.set_value(model.last.bias + 1000)


def test_an_update_that_makes_later_losses_spike_is_reached_by_widening(tmp_path):
    assert_heals(tmp_path, [[12, 16]], Trainer, SPIKES, callbacks=[Ruins], **LONG)


def test_a_run_that_cannot_get_behind_the_bad_update_does_not_skip_its_way_to_the_end(tmp_path):
    stop = stopped(tmp_path, callbacks=[Ruins], on_divergence="rollback", save_total_limit=1, **SPIKES, **LONG)
    assert "would skip the rest of the run" in str(stop)


def test_the_steps_that_the_user_skips_stay_skipped(tmp_path):
    oracle = runs.run(tmp_path / "oracle", skip_data_intervals=[[10, 11], [9, 9]], **LONG)
    flags = {"on_divergence": " Rollback ", "skip_data_intervals": [[10, 11]], "trainer": harmed(gradients=[9])}
    assert_same_end(runs.run(tmp_path / "out", **flags, **LONG), oracle)


class CountsEpochs(stock.TrainerCallback):
    epochs = 0

    def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
        self.epochs += 1

    def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.noisy = self.epochs % 2


STREAM = {"max_steps": 20, "save_steps": 5}
LEFT_OVER = {"sampler": "paddle", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(STREAM | {"data": functools.partial(kind, noisy=True)}, id=kind.__name__)
        for kind in (data.Stream, data.Stateful, data.Restarting, data.HuggingFace)
    ]
    + [
        pytest.param(STREAM | {"data": data.Stream, "dataloader_num_workers": 2}, id="a stream in workers"),
        pytest.param(STREAM | {"sampler": "unknown"}, id="an unknown sampler"),
        pytest.param(STREAM | {"sampler": "random", "collate": data.noisy_collate}, id="a random sampler"),
        pytest.param(STREAM | {"sampler": "pretraining", "dataloader_num_workers": 1}, id="pretraining"),
        pytest.param(STREAM | {"callbacks": [CountsEpochs]}, id="a callback that counts epochs"),
        pytest.param(STREAM | {"ignore_data_skip": True}, id="ignore_data_skip"),
        pytest.param(STREAM | LEFT_OVER, id="left-over batches"),
        pytest.param(STREAM | {"model": models.lora, "data": data.Tokens}, id="an adapter"),
        pytest.param(STREAM | {"model": models.Half, "bf16": True, "fp16_opt_level": "O2"}, id="bfloat16"),
    ],
)
def test_a_rollback_into_an_earlier_epoch_is_exact_for_all_kinds_of_data(tmp_path, options):
    healed = assert_heals(tmp_path, [[9, 9], [15, 15]], harmed({9: NAN, 15: NAN}), **options)
    assert all("ROLLBACK" in warning or "ignore_data_skip" in warning for warning in healed.warnings), healed.warnings


def test_a_checkpoint_that_has_seen_the_left_over_batches_of_the_bad_step_is_not_good(tmp_path):
    healed = assert_heals(tmp_path, [[7, 7]], harmed({7: NAN}), save_strategy="epoch", num_train_epochs=4, **LEFT_OVER)
    assert runs.warned(healed, "Going back to step 3,")


def test_a_run_whose_last_step_is_skipped_trains_no_further(tmp_path):
    healed = assert_heals(tmp_path, [[8, 8]], harmed({8: NAN}), data=data.Stateful, max_steps=8)
    assert healed.trainer.state.global_step == 8


def test_evaluations_and_the_best_model_are_those_of_the_healed_run(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "evaluation_strategy": "steps"}
    assert_heals(tmp_path / "best", [[11, 17]], harmed({14: NAN}), {"rollback_margin": 3}, eval_steps=4, **best, **LONG)
    reads_on = harmed({6: NAN}, base=evaluating.ReadsOn)
    assert_heals(tmp_path / "kept", [[6, 6]], reads_on, max_steps=7, save_steps=2, **evaluating.EVALUATING)


@pytest.mark.parametrize(("flags", "skipped", "back_to"), [({}, [11, 11], 10), ({"rollback_margin": 2}, [9, 13], 8)])
def test_a_snapshot_spares_the_steps_since_the_checkpoint(tmp_path, flags, skipped, back_to):
    flags = flags | {"snapshot_dir": str(tmp_path / "memory")}
    healed = assert_heals(tmp_path, [skipped], harmed({11: NAN}), flags, **LONG)
    assert runs.warned(healed, f"Going back to step {back_to},")
    assert list((tmp_path / "memory").iterdir()) == []


@pytest.mark.parametrize(("rotten", "margin", "skipped"), [(8, 0, [11, 11]), (4, 4, [9, 15])])
def test_a_damaged_checkpoint_is_passed_over_even_for_a_later_one(tmp_path, rotten, margin, skipped):
    class Rots(stock.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == rotten:
                file = next(tmp_path.glob(f"out/checkpoint-{rotten}/optimizer-*.safetensors"), None)
                file and file.write_bytes(file.read_bytes()[:-8] + b"rotten!!")

    healed = assert_heals(tmp_path, [skipped], harmed({11: NAN}), {"rollback_margin": margin}, callbacks=[Rots], **LONG)
    assert runs.warned(healed, "DAMAGED CHECKPOINT", f"checkpoint-{rotten}")


@pytest.mark.parametrize("first_run", [runs.run, runs.run_stock])
def test_a_run_can_go_back_to_the_checkpoint_of_another_folder_that_it_resumed(tmp_path, first_run):
    options = LONG | {"sampler": "paddle", "model": models.Smooth}
    first_run(tmp_path / "first", **options)
    assert_heals(tmp_path, [[10, 10]], harmed({10: NAN}), resume=tmp_path / "first/checkpoint-8", **options)


def test_a_rollback_to_before_the_vocabulary_grew_gives_the_new_rows_their_initial_values(tmp_path):
    options = {"data": data.Tokens, "save_steps": 4, "init_seed": 3}
    runs.run(tmp_path / "first", model=llms.llama, **options)
    options |= {"resume": tmp_path / "first/checkpoint-4", "allow_grown_tensors": True}
    assert_heals(tmp_path, [[7, 7]], harmed({7: NAN}), model=functools.partial(llms.llama, vocab_size=40), **options)


def test_a_rollback_that_cannot_undo_added_layers_is_left_to_the_next_start(tmp_path):
    options = {"data": data.Tokens, "save_steps": 4, "init_seed": 3}
    runs.run(tmp_path / "out", model=functools.partial(llms.llama, num_hidden_layers=1), max_steps=4, **options)
    options |= {"model": llms.llama, "ignore_unmatched_tensors": True}
    oracle = runs.run(tmp_path / "oracle", tmp_path / "out", skip_data_intervals=[[7, 7]], **options)
    with pytest.raises(CheckpointError, match="recorded, but needs a new process"):
        runs.run(tmp_path / "out", "auto", trainer=harmed({7: NAN}), on_divergence="rollback", **options)
    assert_same_end(runs.run(tmp_path / "out", "auto", **options), oracle)


def test_a_resumed_run_judges_by_the_losses_from_before_the_resume(tmp_path):
    options = LONG | SPIKES | {"trainer": harmed({14: 1e4}), "on_divergence": "stop"}
    first, again = stopped(tmp_path, **options), stopped(tmp_path, "auto", **options)
    assert (first.step, first.code, first.checkpoint) == (14, 65, str(tmp_path / "checkpoint-12"))
    assert "standard deviations" in str(first)
    assert f"The last good checkpoint is {tmp_path}/checkpoint-12." in str(first)
    assert str(again) == str(first)
    assert_same_end(
        runs.run(tmp_path, "auto", **options | {"on_divergence": "rollback", "trainer": harmed({14: 1e4})}),
        runs.run(tmp_path / "oracle", skip_data_intervals=[[14, 14]], **LONG),
    )


def test_a_step_that_has_diverged_is_not_saved_and_the_last_good_checkpoint_is_finite(tmp_path):
    flags = {"on_divergence": "stop", "use_async_save": True, "snapshot_dir": str(tmp_path / "memory")}
    stop = stopped(tmp_path, trainer=harmed(gradients=[5]), **flags)
    assert list((tmp_path / "memory").iterdir()) == []
    assert (stop.step, stop.checkpoint) == (6, str(tmp_path / "checkpoint-4"))
    assert runs.steps_in(tmp_path) == [1, 2, 3, 4, 5]


def test_rollbacks_are_limited_also_across_restarts(tmp_path):
    options = LONG | {"trainer": harmed({6: NAN, 9: NAN, 15: NAN}), "on_divergence": "rollback", "max_rollbacks": 2}
    for resume in (None, "auto"):
        stop = stopped(tmp_path, resume, **options)
        assert stop.step == 15
        assert "It has had its 2 rollback(s)" in str(stop)


@pytest.mark.parametrize("flags", [{"save_steps": 100}, {"save_strategy": "no"}])
def test_with_nothing_to_go_back_to_the_run_stops_and_takes_no_other_runs_checkpoint(tmp_path, flags):
    runs.run(tmp_path, max_steps=2)
    stop = stopped(tmp_path, trainer=harmed({5: NAN}), on_divergence="rollback", **flags)
    assert stop.checkpoint is None
    assert "no good checkpoint to go back to" in str(stop)
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


def test_by_default_the_host_raises_its_own_error(tmp_path):
    with pytest.raises(ValueError, match="Loss contains inf or nan"):
        runs.run(tmp_path, trainer=harmed({3: NAN}))


def test_a_step_that_the_loss_scaler_skips_is_no_divergence(tmp_path):
    options = {"trainer": harmed({4: NAN, 9: 1e4}, base=scaled(Trainer, overflows=(8,))), "fp16": True} | SPIKES
    watched = runs.run(tmp_path / "watched", on_divergence="stop", model=models.Smooth, **options)
    runs.assert_same_tensors(watched.weights, runs.run(tmp_path / "plain", model=models.Smooth, **options).weights)
    options["trainer"] = harmed({9: 1e3}, base=scaled(Trainer, overflows=()))
    assert stopped(tmp_path / "spiked", on_divergence="stop", model=models.Smooth, **options).step == 9


def test_a_loss_that_stays_nan_under_the_scaler_is_a_divergence_also_across_a_restart(tmp_path):
    trainer = harmed(dict.fromkeys(range(6, 99), NAN), base=scaled(Trainer, overflows=()))
    options = {"trainer": trainer, "fp16": True, "model": models.Smooth, "on_divergence": "stop", "save_steps": 4}
    runs.run(tmp_path, max_steps=28, **options)
    stop = stopped(tmp_path, "auto", max_steps=98, **options)
    assert (stop.step, stop.checkpoint) == (55, str(tmp_path / "checkpoint-4"))


def test_a_run_that_saves_nothing_goes_back_to_the_checkpoint_that_it_resumed(tmp_path):
    for name in ("oracle", "out"):
        runs.run(tmp_path / name, max_steps=4, **LONG)
    assert_heals(tmp_path, [[7, 7]], harmed({7: NAN}), resume="auto", save_strategy="no")


def test_left_over_batches_make_no_spike(tmp_path):
    class Flat(Trainer):
        def compute_loss(self, model, inputs):
            return super().compute_loss(model, inputs) * 0 + 2

    options = LEFT_OVER | {"num_train_epochs": 3, "spike_window": 2, "on_divergence": "stop"}
    assert runs.run(tmp_path, trainer=Flat, **options).steps[-1][0] == 9


def test_watching_changes_no_run_and_reads_no_more_from_the_device(tmp_path, monkeypatch):
    reads = []
    for name in ("item", "numpy", "tolist", "__float__", "__bool__", "__int__"):
        original = getattr(runs.paddle.Tensor, name)
        count = lambda self, *args, original=original: (reads.append(1), original(self, *args))[1]  # noqa: E731
        monkeypatch.setattr(runs.paddle.Tensor, name, count)
    results, counts = [], []

    class Counts(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            counts[-1].append(len(reads))

    for action in ("ignore", "rollback"):
        reads.clear()
        counts.append([])
        results.append(
            runs.run(tmp_path / action, on_divergence=action, callbacks=[Counts], gradient_accumulation_steps=2)
        )
    runs.assert_exact(*results, 0)
    assert counts[1][:-1] == counts[0][:-1], "only after the last step are the weights checked"
    assert counts[0][0] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"on_divergence": "retry"}, "must be ignore, stop or rollback"),
        ({"spike_threshold": NAN}, "--spike_threshold must be"),
        ({"spike_window": 1}, "--spike_window must be a whole number from 2"),
        ({"max_rollbacks": -1}, "--max_rollbacks must be"),
        ({"hang_timeout": -1}, "--hang_timeout must be"),
        ({"on_divergence": "rollback", "ignore_save_lr_and_optim": True}, "needs whole checkpoints"),
    ],
)
def test_wrong_flags_are_refused(tmp_path, flags, words):
    with pytest.raises(CheckpointError, match=words):
        runs.run(tmp_path, **flags)


def heal_on_ranks(layout, folder):
    criterion = llms.transformers.LlamaPretrainingCriterion
    forward = criterion.forward

    class Breaks(stock.TrainerCallback):
        """This makes the last rank's loss of steps 4 and 8 NaN, also in a pipeline."""

        def on_step_begin(self, args, state, control, **kwargs):
            factor = NAN if state.global_step in (3, 7) and args.process_index == args.world_size - 1 else 1.0
            criterion.forward = lambda *inputs: forward(*inputs) * factor

    options = {"model": llms.llama, "callbacks": [Breaks], "max_steps": 10, "max_grad_norm": 1.0}
    oracle = layouts.train(folder / "oracle", layout, skip_data_intervals=[[4, 4], [8, 8]], **options)
    return layouts.train(folder / "out", layout, on_divergence="rollback", **options), oracle


QUICK = ("data", "pipeline", "split_param")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in layouts.LAYOUTS]
)
def test_all_ranks_go_back_together_when_one_has_diverged(tmp_path, name):
    layout = layouts.LAYOUTS[name]
    healed, oracle = zip(*on_ranks(layout.ranks, heal_on_ranks, layout, tmp_path), strict=True)
    runs.assert_same_tensors(layouts.whole(healed, 10), layouts.whole(oracle, 10))
    for ours, theirs in zip(healed, oracle, strict=True):
        assert ours.train_loss == theirs.train_loss
        assert [step for step, *_ in ours.steps] == [1, 2, 3, 3, 5, 6, 7, 7, 9, 10]
