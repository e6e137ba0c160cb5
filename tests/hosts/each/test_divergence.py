"""A divergence stops or rolls back a run, on whichever host is installed."""

import pytest

from paddle_resume import UnsupportedError
from tests.kit import command, hosted, runs
from tests.kit.diverging import NAN, assert_heals, harmed, stopped

CAN_SKIP = hasattr(hosted.stock.TrainingArguments, "skip_data_intervals")
OPTIONS = {"gradient_accumulation_steps": 2, "num_train_epochs": 4, "save_steps": 2}


@pytest.mark.parametrize("factor", [NAN, 1e4])
def test_a_run_stops_and_names_its_last_good_checkpoint(tmp_path, factor):
    flags = {"on_divergence": "stop", "spike_window": 5, "hang_timeout": 600}
    stop = stopped(tmp_path, trainer=harmed({8: factor}), **flags, **OPTIONS)
    assert (stop.step, stop.checkpoint) == (8, str(tmp_path / "checkpoint-6"))


def test_a_rollback_is_exact_or_refused(tmp_path):
    if CAN_SKIP:
        assert_heals(tmp_path, [[4, 4], [8, 8]], harmed({4: NAN}, gradients=[8]), **OPTIONS)
    else:
        with pytest.raises(UnsupportedError, match="needs --skip_data_intervals"):
            runs.run(tmp_path, on_divergence="rollback")


SPIKES_AT_6 = """
from paddleformers.trainer import Trainer

step = Trainer.training_step
Trainer.training_step = lambda self, *given: step(self, *given) * (100 if self.state.global_step == 5 else 1)
"""


@pytest.mark.skipif(not hosted.IS_FORMERS, reason="PaddleFormers alone has such jobs")
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "packing=true"),
        (2, "stage=DPO train_dataset_path=./dpo.jsonl"),
        (2, "packing=true pipeline_model_parallel_size=2"),
    ],
)
def test_a_job_that_is_rolled_back_ends_as_the_stock_job_that_skips_the_step(folder, ranks, settings):
    from tests.kit.jobs import final_model, train

    (folder / "spike.py").write_text(SPIKES_AT_6)
    job = [folder, ranks, *settings.split(), "max_steps=8", "save_steps=3"]
    train(*job, "output_dir=stock", "skip_data_intervals=[[6,6]]", is_stock=True)
    train(*job, "output_dir=ours", "on_divergence=rollback", "spike_window=4", "custom_register_path=spike.py")
    runs.assert_same_tensors(final_model(folder / "ours"), final_model(folder / "stock"))
    assert [each["step"] for each in command.ok("inspect", folder / "ours")["rollbacks"]] == [6]
