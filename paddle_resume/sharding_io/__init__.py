"""ShardingIO: saving and loading a model and its optimizer on any number of ranks."""

from paddle_resume.sharding_io.component import ShardingIO
from paddle_resume.sharding_io.opened import Restored
from paddle_resume.sharding_io.request import Saved

__all__ = ["Restored", "Saved", "ShardingIO"]
