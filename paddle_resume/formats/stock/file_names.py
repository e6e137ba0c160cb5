# ruff: noqa  # TEMP
from paddle_resume.formats.stock.files import SCALER as SCALER  # TEMP
from paddle_resume.formats.stock.files import SCHEDULER as SCHEDULER  # TEMP
from paddle_resume.formats.stock.files import TRAINER_STATE as TRAINER_STATE  # TEMP
from paddle_resume.formats.stock.files import TRAINING_ARGS as TRAINING_ARGS  # TEMP
