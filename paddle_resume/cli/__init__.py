"""This package is the paddle-resume command: its options and its output. It needs no Paddle."""

from paddle_resume.cli.running import main

__all__ = ["main"]
