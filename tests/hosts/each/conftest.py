import pytest


@pytest.fixture
def folder(tmp_path):
    """A folder with a job of PaddleFormers, its data and its models."""
    from tests.kit import jobs  # only that host can import it

    return jobs.fill(tmp_path)
