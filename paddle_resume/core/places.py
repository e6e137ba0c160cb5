"""TEMP: old names, until their importers are changed."""

from paddle_resume.core.pieces import Cut as Cut  # TEMP
from paddle_resume.core.pieces import Place as Place  # TEMP
from paddle_resume.core.pieces import Span as Span  # TEMP
from paddle_resume.core.pieces import cut_evenly as even_cut  # TEMP

__all__ = ["Cut", "Place", "Span", "even_cut"]
