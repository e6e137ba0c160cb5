"""The manual's links lead somewhere, and the messages that it quotes exist."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

PROJECT = Path(__file__).parents[2]
PAGES = sorted([*PROJECT.glob("README*.md"), *PROJECT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [
        page.name for page in PAGES if page.parent == PROJECT / "docs" and f"(docs/{page.name})" not in readme
    ] == []


def test_each_quoted_message_is_one_that_the_code_gives():
    trees = (ast.parse(path.read_text()) for path in PROJECT.glob("paddle_resume/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = re.findall(r'"([^"]+)"', (PROJECT / "docs/errors.md").read_text())
    assert len(quoted) > 20
    assert [words for words in quoted if words not in texts] == []
