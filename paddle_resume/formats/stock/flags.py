# ruff: noqa  # TEMP
from paddle_resume.formats.stock.values import split_flag as split_flag  # TEMP

words = split_flag  # TEMP
