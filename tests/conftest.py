import logging
import os

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.kit")


@pytest.fixture
def log():
    """The messages that go through PaddleNLP's logger, ours included."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(f"{record.levelname} {record.getMessage()}")
    logger = logging.getLogger("PaddleNLP")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.fixture
def store():
    """An empty bucket in an S3 server on loopback, and an environment that leads only there."""
    from tests.kit import s3

    with s3.serving() as served:
        yield served
