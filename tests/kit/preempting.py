"""Asking a run to stop, from within it, at a chosen moment."""

import os
import signal
from functools import partial
from unittest import mock

import paddle.distributed as dist

from paddle_resume import Preempted, Trainer
from paddle_resume.trainer.session import TrainSession
from tests.kit import models
from tests.kit.hosted import stock
from tests.kit.runs import run


def send(number=signal.SIGTERM, rank=0):
    if dist.get_rank() == rank:
        os.kill(os.getpid(), number)


def at(event, step, action=send):
    def hook(self, args, state, control, **kwargs):
        if state.global_step == step:
            action()

    return type("At", (stock.TrainerCallback,), {event: hook})


def with_clock(seconds_at):
    """Return a Trainer whose clock shows `seconds_at(step)`."""

    class Clocked(Trainer):
        def train(self):
            with mock.patch.object(TrainSession, "clock", side_effect=lambda: seconds_at(self.state.global_step)):
                return super().train()

    return Clocked


class Evaluated(models.Net):
    """Runs `action` in its `batch`th batch of evaluation, and counts them in a buffer."""

    def __init__(self, batch=0, action=send):
        super().__init__()
        self.left, self.action = batch, action

    def forward(self, x, labels):
        if not self.training:
            self.calls = self.calls + 1
            self.left -= 1
            if not self.left:
                self.action()
        return super().forward(x, labels)


def in_evaluation(batch, action=send):
    return partial(Evaluated, batch, action)


def stopped(*arguments, **options):
    """The step at which the run stops, as it must."""
    try:
        run(*arguments, **options)
    except Preempted as stop:
        status, step = stop.code, stop.step
    else:
        raise AssertionError("train() returned")
    assert status == 75
    return step
