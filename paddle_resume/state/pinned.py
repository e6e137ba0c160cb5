"""TEMP: old names, until their importers are changed."""

from paddle_resume.state.tensors import PendingCopy as Transfer  # TEMP
from paddle_resume.state.tensors import find_pinned_copier as copier  # TEMP

__all__ = ["Transfer", "copier"]
