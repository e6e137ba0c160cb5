"""TEMP: old names, until their importers are changed."""

from paddle_resume.state.topology import expert_parallel as expert_seat  # TEMP

__all__ = ["expert_seat"]
