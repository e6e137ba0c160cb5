"""TEMP: old names, until their importers are changed."""

from paddle_resume.state.rng import keeps_streams as keeps_streams  # TEMP
from paddle_resume.state.rng import resume_streams as restore  # TEMP

__all__ = ["keeps_streams", "restore"]
