"""Every example in the manual runs as it stands, and prints what the page shows.

The `python` fences of a page make one script. An `output` fence holds what the last of them printed, with `...` for
any text. A `flatppl` fence is a whole module.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flatppl

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUN_STRICTLY = """
import runpy, warnings, flatfit
warnings.simplefilter("error", flatfit.FitWarning)
warnings.simplefilter("error", RuntimeWarning)
runpy.run_path("page.py", run_name="__main__")
"""
END_OF_FENCE = "\f"
PAGES = {
    page.stem: text
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if re.search("^```(python|flatppl)$", text := page.read_text(encoding="utf-8"), re.MULTILINE)
}


def script_of(text):
    """Each line keeps its number in the page."""
    script = ""
    for fence in FENCE.finditer(text):
        if fence[1] == "python":
            script += "\n" * (text.count("\n", 0, fence.start(2)) - script.count("\n"))
            script += f"{fence[2]}print(end={END_OF_FENCE!r})"
    return script


def printed_by(text, folder):
    """What each `python` fence prints. A process of its own keeps a page's settings from the other tests."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "page.py").write_text(script_of(text), encoding="utf-8")
    environment = {**os.environ, "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", RUN_STRICTLY]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout.split(END_OF_FENCE)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(page, tmp_path):
    outputs, printed = iter(printed_by(PAGES[page], tmp_path)), ""
    for language, content in FENCE.findall(PAGES[page]):
        if language == "python":
            printed = next(outputs)
        elif language == "flatppl":
            flatppl.flatppl(content)
        elif language == "output":
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(content, printed, flags), f"it prints:\n{printed}"
