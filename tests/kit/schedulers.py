"""This module has schedulers and optimizers of the kinds that scripts write."""

import itertools

import paddle
from paddle.optimizer import lr

from tests.kit.hosted import stock


class Phases(lr.LRScheduler):
    """Asking for its rate steps one of the schedulers in a list, which its state_dict leaves out."""

    def __init__(self, rate):
        self.phases = [lr.LambdaDecay(rate / 5, lambda step: 1.5**step), lr.CosineAnnealingDecay(rate, 12)]
        super().__init__(rate)

    def get_lr(self):
        phase = self.phases[self.last_epoch >= 3]
        phase.step()
        return phase()


class Drawn(lr.LRScheduler):
    """Asking for its rate uses up an item of an iterator, which nothing can put back."""

    def __init__(self, rate):
        self.counts = itertools.count(1)
        super().__init__(rate)

    def get_lr(self):
        return self.base_lr / next(self.counts)

    def set_state_dict(self, state):
        super().set_state_dict(state)
        self.counts = itertools.count(self.last_epoch + 2)


SCHEDULERS = {
    "cosine": lambda rate: lr.CosineAnnealingDecay(rate, 12),
    "linear": lambda rate: lr.LinearLR(rate, 6),
    "exponential": lambda rate: lr.ExponentialDecay(rate, 0.9),
    "warm-up": lambda rate: lr.LinearWarmup(lr.LinearLR(rate, 4), 2, 0.0, rate),
    "restarts": lambda rate: lr.CosineAnnealingWarmRestarts(rate, T_0=3, T_mult=2),
    "closure": lambda rate: lr.LambdaDecay(1.0, lambda step: rate / (step + 1)),
    "phases": Phases,
    "drawn": Drawn,
}


class Averaging(paddle.optimizer.AdamW):
    """It adds a count and a tensor for each parameter to its state_dict."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.count, self.averages = 0, {}

    def _finish_update(self, block, parameters_and_grads):
        super()._finish_update(block, parameters_and_grads)
        self.count += 1
        pairs = parameters_and_grads["params"] if isinstance(parameters_and_grads, dict) else parameters_and_grads
        for parameter, _ in pairs:
            average = self.averages[parameter.name] = (self.averages.get(parameter.name, parameter) + parameter) / 2
            parameter.set_value(parameter + (average - parameter) / (1 + self.count % 3))

    def state_dict(self):
        return super().state_dict() | {"count": self.count, "averages": self.averages}

    def set_state_dict(self, state):
        self.count, self.averages = state.pop("count"), state.pop("averages")
        super().set_state_dict(state)


class Anchored(paddle.optimizer.Momentum):
    """It makes one accumulator before any step, and another in the middle of its first."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for parameter in kwargs["parameters"]:
            self._add_accumulator("visits", parameter, shape=[1])

    def _append_optimize_op(self, block, param_and_grad):
        parameter = param_and_grad[0]
        anchor, visits = self._add_accumulator("anchor", parameter), self._add_accumulator("visits", parameter)
        visits.set_value(visits + 1)
        anchor.set_value(anchor + parameter / visits)
        parameter.set_value(parameter - 0.01 * anchor)
        return super()._append_optimize_op(block, param_and_grad)


def scheduled(name, rate=0.02, kind=paddle.optimizer.AdamW):
    def optimizers(model):
        scheduler = SCHEDULERS[name](rate)
        return kind(scheduler, parameters=model.parameters()), scheduler

    return optimizers


class Rates(stock.TrainerCallback):
    """This callback records on the model the rate with which each step was taken."""

    def on_optimizer_begin(self, args, state, control, optimizer, model, **kwargs):
        vars(model).setdefault("rates", {})[state.global_step + 1] = optimizer.get_lr()
