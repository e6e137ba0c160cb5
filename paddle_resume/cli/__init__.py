"""The paddle-resume command. No Paddle."""

from paddle_resume.cli.running import main

__all__ = ["main"]
