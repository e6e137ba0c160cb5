"""The fine-tuning example's reader of JSON Lines."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_examples import json_lines
from llm_examples.json_lines import Pair, read_pairs

pytestmark = pytest.mark.quick

TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from("\u2028\x85\r\n\ufeff")).filter(str.strip)
GOOD = b'{"src": "a", "tgt": "b"}'


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "data.jsonl"


@given(
    rows=st.lists(st.tuples(TEXTS, TEXTS) | st.sampled_from(["", " \t"]), min_size=1),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    escaped=st.booleans(),
)
def test_what_was_written_comes_back_under_its_line_number(file, rows, newline, encoding, escaped):
    rows = [*rows, ("the last", "has no newline")]
    lines = [
        json.dumps({"id": 1, "src": row[0], "tgt": row[1]}, ensure_ascii=escaped) if isinstance(row, tuple) else row
        for row in rows
    ]
    file.write_bytes(newline.join(lines).encode(encoding))
    assert read_pairs(str(file)) == {number: Pair(*row) for number, row in enumerate(rows, 1) if isinstance(row, tuple)}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-1], "truncated"),
        (GOOD + b",", "trailing characters"),
        (b'{"src": "a"}', "missing required field `tgt`"),
        (b'{"src": "a", "tgt": 4}', "Expected `str`, got `int`"),
        (b'["a", "b"]', "Expected `object`"),
        (b'{"src": " ", "tgt": "b"}', "is empty"),
        (b'{"src": "\\ud800 and more", "tgt": "b"}', "surrogate"),
        (b'{"src": "caf\xe9", "tgt": "b"}', "Save the file as UTF-8"),
        (b'{"x": ' + b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_its_cause(file, line, cause):
    file.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([GOOD, b"", line, GOOD]))
    with pytest.raises(SystemExit, match=f"data.jsonl, line 3: .*{re.escape(cause)}"):
        read_pairs(str(file))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"])
@pytest.mark.parametrize("text", ["中文", "é"])
def test_a_file_in_another_encoding_is_refused(file, text, encoding):
    file.write_bytes(json.dumps({"src": text, "tgt": "b"}, ensure_ascii=False).encode(encoding))
    with pytest.raises(SystemExit, match=r"data\.jsonl, line 1: .*Save the file as UTF-8"):
        read_pairs(str(file))


def test_a_file_that_is_missing_empty_or_too_large(file, monkeypatch):
    with pytest.raises(SystemExit, match="Cannot read the data"):
        read_pairs(f"{file}.missing")
    file.write_bytes(b"\n")
    with pytest.raises(SystemExit, match="holds no sample"):
        read_pairs(str(file))
    monkeypatch.setattr(json_lines, "MAX_BYTES", len(GOOD))
    file.write_bytes(GOOD + b"\n")
    with pytest.raises(SystemExit, match="Pass a part of it"):
        read_pairs(str(file))
