"""The manual's code runs, its links lead somewhere, and its API page is current."""

import doctest
import pkgutil
import re
import runpy
import shutil
import textwrap

import pytest

import tune_sgd
from tests.conftest import ROOT

PAGES = [ROOT / "README.rst", ROOT / "CHANGELOG.rst", *sorted((ROOT / "docs").glob("*.rst"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "tune_sgd").rglob("*.py"))
    if ">>> " in path.read_text()
]


def run_page(name, folder):
    """Runs a page's Python blocks as one script, and returns its variables."""
    page = (ROOT / "docs" / name).read_text()
    blocks = re.findall(r"^\.\. code-block:: python\n((?:\n|   .*\n)+)", page, re.M)
    (script := folder / "script.py").write_text("".join(map(textwrap.dedent, blocks)))
    return runpy.run_path(str(script), run_name="__main__")


@pytest.mark.slow
def test_the_tutorial(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = run_page("tutorial.rst", tmp_path)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 93
    assert tune_sgd.load_experiment("results/budget").trials["epoch"].min() < 12
    history = script["experiment"].history
    assert history["lr"].nunique() > 4, "PBT mutated nothing"
    assert history["lr"].tolist() == pytest.approx(history["config/lr"].tolist())


def test_the_page_on_creators(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page("creators.rst", tmp_path)
    assert "0.1" in capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_the_page_on_budgets(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = run_page("budget.rst", tmp_path)
    assert len(script["experiment"].history) == 30
    assert len(tune_sgd.load_experiment(script["results"]).history) == 30
    assert script["search"].best_config["x"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.slow
def test_the_page_on_scripts(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "script", tmp_path / "script"))
    run_page("scripts.rst", tmp_path)
    assert " train.py --lr=" in capsys.readouterr().out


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
