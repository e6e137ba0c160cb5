"""This module makes a Trainer use a loss scaler on the CPU."""

from unittest import mock

import paddle
from paddle.amp.auto_cast import amp_global_state


def scaled(base, scale=64.0, overflows=(2, 5)):
    class Scaled(base):
        """This Trainer overflows at the steps in `overflows`. Its scale doubles after three good steps."""

        def _wrap_amp_model(self, args, model):
            self.do_grad_scaling, self.amp_dtype, self.scales = True, "float16", []
            # The scaler turns itself off unless it sees an accelerator, though the CPU has its kernels.
            with mock.patch.object(paddle.base.libpaddle.Place, "is_gpu_place", return_value=True):
                self.scaler = paddle.amp.GradScaler(init_loss_scaling=scale, incr_every_n_steps=3)

        def training_step(self, *arguments, **more):
            # The scaler also turns itself off unless the last mixed precision in this process was float16.
            with mock.patch.object(amp_global_state(), "amp_dtype", "float16"):
                return super().training_step(*arguments, **more)

        def compute_loss(self, model, inputs, return_outputs=False):
            self.scales.append(float(self.scaler._scale))
            loss = super().compute_loss(model, inputs)
            if self.state.global_step in overflows:
                loss.register_hook(lambda gradient: gradient * float("inf"))
            return loss

    return Scaled
