"""TEMP: old names, until their importers are changed."""

from paddle_resume.core.geometry import move as move  # TEMP
from paddle_resume.core.pieces import Bytes as Bytes  # TEMP
from paddle_resume.core.reads import are_far_apart as far_apart  # TEMP
from paddle_resume.core.reads import convert_floats as converted  # TEMP

__all__ = ["Bytes", "converted", "far_apart", "move"]
