"""The manual's code runs, its links lead somewhere, and its API page is current."""

import doctest
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import pytest

import tune_sgd
from tests.conftest import ROOT
from tests.manual.pages import PAGES, blocks_of, run_commands, run_page
from tune_sgd.cli import main

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "tune_sgd").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.release
def test_the_tutorial(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = run_page("tutorial")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 93
    assert tune_sgd.load_experiment("results/budget").trials["epoch"].min() < 12
    assert script["experiment"].confirm(script["trainable"], 2, 3)["count"].tolist() == [3, 3]


def test_the_page_on_creators(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page("creators")
    first, _, last = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert last < first


@pytest.mark.release
def test_the_page_on_budgets(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = run_page("budget")
    assert len(script["experiment"].history) == 30
    assert script["search"].best_config["x"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.release
def test_the_page_on_scripts(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "script", tmp_path / "script"))
    run_page("scripts")
    assert " train.py --lr=" in capsys.readouterr().out


@pytest.mark.release
def test_the_commands_and_the_file_of_the_page_on_scripts(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "script", tmp_path / "script"))
    run_commands("scripts")
    Path("page.yaml").write_text(*blocks_of("scripts", "yaml"))
    assert main(["run", "page.yaml"]) == 0
    assert len(tune_sgd.load_experiment("results/page").trials) == 20


@pytest.mark.release
def test_the_readmes_command_is_the_demo(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "script", tmp_path / "script"))
    run_commands("README")
    assert tune_sgd.load_experiment("results/train").history["val_loss"].min() < 0.2
    words = blocks_of("README", "console")[0].partition("tune-sgd")[2].split()
    assert set(words) <= set((ROOT / "Makefile").read_text().split())


def test_every_page_with_python_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("m*/test_*.py"))
    named = {page.stem for page in PAGES if f'"{page.stem}"' in tests}
    assert {page.stem for page in PAGES if blocks_of(page.stem, "python")} <= named


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_in_docstrings(small_ray, tmp_path, monkeypatch, module):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(pkgutil.resolve_name(module), optionflags=flags)
    assert attempted
    assert not failed


def test_the_api_page_is_current_and_whole():
    pytest.importorskip("sphinx")
    script = runpy.run_path(str(ROOT / "docs" / "api_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run docs/api_page.py"
    assert set(tune_sgd.__all__) <= {name.partition(".")[0] for name in script["NAMES"]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_works_in_the_repository(page):
    text = page.read_text()
    assert not re.search(":(doc|ref):", text)
    for name, anchor in re.findall(r"<([\w/.-]+)(?:#([\w-]+))?>`_", text):
        headings = re.findall(r"^(.+)\n[-=]{3,}$", (page.parent / name).read_text(), re.M)
        assert anchor in ["", *(each.lower().replace(" ", "-") for each in headings)], name
