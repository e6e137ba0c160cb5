"""This package connects checkpoints to a host's Trainer. Start reading at `mixin`, then `session`."""
