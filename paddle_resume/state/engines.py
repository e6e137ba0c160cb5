"""TEMP: old names, until their importers are changed."""

from paddle_resume.state.rng import from_plain as native  # TEMP

__all__ = ["native"]
