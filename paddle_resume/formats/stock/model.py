# ruff: noqa  # TEMP
from paddle_resume.formats.stock.tensors import Buffer as Buffer  # TEMP
from paddle_resume.formats.stock.tensors import Model as Model  # TEMP
from paddle_resume.formats.stock.tensors import Rule as Rule  # TEMP
