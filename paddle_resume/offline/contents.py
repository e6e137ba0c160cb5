# ruff: noqa  # TEMP
from paddle_resume.formats.checkpoint import CHUNK as CHUNK  # TEMP
from paddle_resume.formats.checkpoint import DTYPES as DTYPES  # TEMP
from paddle_resume.formats.checkpoint import Checkpoint as Checkpoint  # TEMP
from paddle_resume.formats.checkpoint import natural_key as natural_key  # TEMP

natural = natural_key  # TEMP
whole_tensors = Checkpoint.whole_tensors  # TEMP
elements = Checkpoint.read_array  # TEMP
value = Checkpoint.read_value  # TEMP
