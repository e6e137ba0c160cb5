"""This module holds the package's logger, and the warnings that people search their logs for."""

import logging

# As a child of PaddleNLP's logger it shares that one's format and level without importing it.
logger = logging.getLogger("PaddleNLP.paddle_resume")


def warn_inexact(cause: str) -> None:
    logger.warning(f"RESUME MAY NOT BE EXACT: {cause}.")


def follow(host_logger: str) -> None:
    """Log through that host's logger from now on. The name stays, so a script's settings for it keep working."""
    logger.parent = logging.getLogger(host_logger)
    logger.setLevel(logger.level)  # drops what it has cached about its level


def warn_damaged(path: object, fault: object) -> None:
    logger.warning(f"DAMAGED CHECKPOINT: {fault} {path} is passed over, and is kept for you to look at.")
