"""The package's logger."""

import logging
import re

# As a child of PaddleNLP's logger it shares that one's format and level without importing it.
logger = logging.getLogger("PaddleNLP.paddle_resume")

# The names of flags whose values are never recorded or shown.
SECRET = re.compile(r"(^|_)(api_key|access_key|token|secret|password|proxy)$")
