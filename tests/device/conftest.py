"""These tests run in a pytest of their own, on the test device or on the real one that DEVICE names."""

import os
import platform
import tempfile
from collections import Counter, defaultdict

import pytest

_REAL = os.environ.get("DEVICE", "").strip().lower()
os.environ["TEST_DEVICE"] = "mlu" if _REAL in ("", "cpu") else _REAL
# Without these, a GPU does not repeat even an unbroken run, and rounds too coarsely to compare two layouts.
os.environ.update(FLAGS_cudnn_deterministic="1", FLAGS_embedding_deterministic="1", NVIDIA_TF32_OVERRIDE="0")

from tests.kit import devices  # noqa: E402

if devices.IS_EMULATED and "PYTEST_XDIST_WORKER" not in os.environ:
    _built = tempfile.TemporaryDirectory()
    devices.build_plugin(_built.name)


def pytest_sessionstart():
    import paddle

    if paddle.device.get_device().partition(":")[0] != devices.KIND:
        pytest.exit(f"This Python's Paddle has no {devices.KIND}. Name another with PYTHON=, or leave out DEVICE.", 2)


def pytest_terminal_summary(terminalreporter):
    """Print a table for a bug report."""
    import paddle

    from tests.kit import hosted

    outcomes, failed = defaultdict(Counter), []
    for status, column in {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped"}.items():
        for report in terminalreporter.stats.get(status, ()):
            path, _, name = report.nodeid.partition("::")
            outcomes[os.path.basename(path).removeprefix("test_").removesuffix(".py")][column] += 1
            failed += [f"- failed: `{name or path}`"] * (column == "failed")
    where = "the test device" if devices.IS_EMULATED else f"{devices.count()} x {devices.KIND}"
    host = f"{hosted.PACKAGE} {__import__(hosted.PACKAGE).__version__}"
    lines = ["", f"On {where}, with Paddle {paddle.__version__}, {host} and Python {platform.python_version()}:", ""]
    lines += ["| tests | passed | failed | skipped |", "|---|---|---|---|"]
    lines += [f"| {name} | {n['passed']} | {n['failed']} | {n['skipped']} |" for name, n in sorted(outcomes.items())]
    terminalreporter.write_line("\n".join([*lines, "", *failed]))
