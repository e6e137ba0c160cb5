"""TEMP: old names, until their importers are changed."""

from paddle_resume.core.pieces import drop_expert_rank as identified  # TEMP
from paddle_resume.core.pieces import find_ambiguous_experts as ambiguous_experts  # TEMP
from paddle_resume.core.pieces import kind_of as kind_of  # TEMP
from paddle_resume.core.writes import Bundle as Bundle  # TEMP
from paddle_resume.core.writes import Listing as Listing  # TEMP
from paddle_resume.core.writes import bundle_pieces as bundled  # TEMP
from paddle_resume.core.writes import decode_listings as decode  # TEMP
from paddle_resume.core.writes import distinct_pieces as distinct_pieces  # TEMP
from paddle_resume.core.writes import encode_bundle as encode  # TEMP

__all__ = [
    "Bundle",
    "Listing",
    "ambiguous_experts",
    "bundled",
    "decode",
    "distinct_pieces",
    "encode",
    "identified",
    "kind_of",
]
