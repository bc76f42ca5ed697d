"""The tutorial and the recipes run as they stand, and no link leads nowhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SET_UP, *RECIPES = (ROOT / "docs/recipes.md").read_text().split("\n## ")


def cells_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param((ROOT / "docs/tutorial.md").read_text(), id="tutorial")]
    + [pytest.param(SET_UP + recipe, id=recipe.partition("\n")[0]) for recipe in RECIPES],
)
def test_its_cells_run_with_their_assertions_and_no_notice(nb, page):
    assert "assert " in page
    for cell in cells_in(page):
        assert nb.run(cell, timeout=250).notices == ""


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
