"""The reference leaves nothing public out, and the links between the pages lead somewhere."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import flatfit

ROOT = Path(__file__).parents[2]
API = (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", flatfit.__all__)
def test_a_public_name_has_a_row_with_its_arguments_or_fields(name):
    (row,) = re.findall(rf"^\| \[?`{name}[(`].*", API, re.MULTILINE)
    item = getattr(flatfit, name)
    if inspect.isfunction(item):
        call = row.split("`")[1].replace("...", re.search("^`(model, .*)`", API, re.MULTILINE)[1])
        written = set(re.findall(r"\w+(?:=[^,)]+)?", call.replace('"', "'"))) - {name}
        parameters = inspect.signature(item).parameters.values()
        assert written == {p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters}
    elif dataclasses.is_dataclass(item):
        fields = {field.name for field in dataclasses.fields(item) if not field.name.startswith("_")}
        assert fields - {"problems"} <= set(re.findall(r"`(\w+)`", row))


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
