"""TEMP: old names, until their importers are changed."""

from paddle_resume.state.places import declare_experts as declare_experts  # TEMP
from paddle_resume.state.places import declare_split as declare_split  # TEMP

__all__ = ["declare_experts", "declare_split"]
