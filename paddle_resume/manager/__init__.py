"""This package decides which checkpoint to resume and which to delete. It needs no Paddle."""

from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.retention import Retention

__all__ = ["CheckpointManager", "Retention"]
