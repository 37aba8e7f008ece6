"""Finding the manual's snippets, and running them as they are written."""

import re
import runpy
import shlex
import textwrap
from pathlib import Path

from tests.conftest import ROOT
from tune_sgd.cli import main

PAGES = [ROOT / "README.rst", ROOT / "CHANGELOG.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def blocks_of(name, language):
    (page,) = (each for each in PAGES if each.stem == name)
    pattern = rf"^\.\. code-block:: {language}\n((?:\n|   .*\n)+)"
    return [textwrap.dedent(each) for each in re.findall(pattern, page.read_text(), re.M)]


def run_page(name, given=None):
    """Runs a page's Python as one script in the current folder, and returns its variables."""
    Path("script.py").write_text("".join(blocks_of(name, "python")))
    return runpy.run_path("script.py", given, run_name="__main__")


def run_commands(name, **replacements):
    """Runs a page's tune-sgd commands in the current folder."""
    text = "".join(blocks_of(name, "console")).replace("\\\n", "")
    lines = re.findall(r"^\$ tune-sgd (.*)", text, re.M)
    assert lines
    for line in lines:
        assert main([replacements.get(w, w) for w in shlex.split(line, comments=True)]) == 0, line
