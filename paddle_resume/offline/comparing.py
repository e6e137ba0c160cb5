# ruff: noqa  # TEMP
from paddle_resume.formats.comparison import Comparison as Comparison  # TEMP
from paddle_resume.formats.comparison import Difference as Difference  # TEMP
from paddle_resume.formats.comparison import compare_tensors as compare_tensors  # TEMP
from paddle_resume.formats.comparison import compare_values as compare_values  # TEMP

changed = compare_values  # TEMP
