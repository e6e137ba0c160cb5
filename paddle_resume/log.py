"""The package's logger."""

import logging

# As a child of PaddleNLP's logger it shares that one's format and level without importing it.
logger = logging.getLogger("PaddleNLP.paddle_resume")
