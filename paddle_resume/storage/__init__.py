"""This package keeps checkpoints in folders and object stores. It needs no Paddle."""
