"""docs/flags.md names every flag about checkpoints, and puts each stock one under the right heading."""

import dataclasses
import re
from pathlib import Path

from paddle_resume import ResumeArguments
from tests.kit.flags import FLAGS, VALUES, outcome
from tests.kit.hosted import stock

PAGE = (Path(__file__).parents[2] / "docs/flags.md").read_text()


def listed_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`--(\w+)", " ".join(first_cells)))


HONOURED = listed_under("Stock flags that are honoured")
INERT = listed_under("Stock flags that have no effect on checkpoints")


def test_the_new_flags_are_all_there():
    assert listed_under("New") == {field.name for field in dataclasses.fields(ResumeArguments)}


def test_the_stock_flags_are_all_there_and_all_exist():
    assert set(FLAGS) <= HONOURED | INERT <= {field.name for field in dataclasses.fields(stock.TrainingArguments)}


def test_each_that_is_said_to_have_no_effect_is_named_in_the_warning(tmp_path):
    alone = INERT - {"pdc_download_timeout"}  # it only modifies another
    (message,) = outcome(tmp_path, **{name: VALUES.get(name, True) for name in alone})
    assert set(re.findall(r"^  --(\w+)", message, re.MULTILINE)) == alone
