"""The host's DPOTrainer on a tiny Llama."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp.trl import DPOTrainer, preference_collate_fn

from paddle_resume import ResumeMixin, TrainingArguments
from tests.kit import models
from tests.kit.runs import FLAGS


class Trainer(ResumeMixin, DPOTrainer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lines = {}

    def log(self, logs, **kwargs):
        super().log(logs, **kwargs)
        if "loss" in logs:
            self.lines[self.state.global_step] = logs["loss"], logs["rewards/margins"]


def pair(index):
    tokens = np.random.RandomState(index).randint(3, 32, 8).tolist()
    return {
        "input_ids": tokens,
        "position_ids": list(range(8)),
        "response_0_labels": [0, 0, *tokens[2:5], 0, 0, 0],
        "response_1_labels": [0] * 5 + tokens[5:],
        "attention_mask": np.tri(8, dtype="float32")[None],
        "response_indexs": [[2, 5, 8, 0]],
    }


def build(out, update_steps, **flags):
    own = {"per_device_train_batch_size": 1, "max_steps": 8, "logging_steps": 3, "remove_unused_columns": False}
    config = SimpleNamespace(beta=0.1, loss_type="sigmoid", label_smoothing=0.0, pref_loss_ratio=1.0)
    vars(config).update(sft_loss_ratio=0.0, reference_free=False, lora=False, ref_model_update_steps=update_steps)
    args = TrainingArguments(str(out), **FLAGS | own | flags)
    paddle.seed(0)
    # It wraps the reference model even in one process, where Fleet has not been started.
    with mock.patch.object(fleet, "distributed_model", lambda model: model):
        return Trainer(
            model=models.llama(),
            ref_model=models.llama(),
            dpo_config=config,
            args=args,
            train_dataset=list(map(pair, range(12))),
            data_collator=partial(preference_collate_fn, max_seq_len=8),
        )
