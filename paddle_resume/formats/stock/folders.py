# ruff: noqa  # TEMP
from paddle_resume.formats.stock.files import WEIGHTS_ONLY_ADVICE as WEIGHTS_ONLY_ADVICE  # TEMP
from paddle_resume.formats.stock.files import has_more_than_weights as has_more_than_weights  # TEMP
from paddle_resume.formats.stock.files import has_weights as has_weights  # TEMP
from paddle_resume.formats.stock.files import only_weights as only_weights  # TEMP
from paddle_resume.formats.stock.files import refuse_paddleformers as refuse_paddleformers  # TEMP
