import html.parser
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from tests.analysis.folders import Sweep
from tune_sgd import load_experiment
from tune_sgd.cli import main

HOSTILE = "<script>$\\frac{$</script>"


@pytest.fixture
def folder(tmp_path):
    sweep = Sweep(tmp_path / "<b>sweep")
    for number, lr in enumerate([1e-4, 1e-3, 1e-2, 1e-1]):
        config = {
            "lr": lr,
            "dropout": number / 10,
            HOSTILE: [HOSTILE, "=1+1", None, (1, 2)][number],
        }
        sweep.attempt(
            f"t{number}",
            config,
            [1 / (number + n) for n in range(1, 3 + number)],
            saves=[2],
            note="@SUM(A1)",
        )
    sweep.attempt("wild", {"lr": 10.0}, [1e30])
    sweep.fail("broken", {"lr": -1}, f"Traceback\nValueError: {HOSTILE}")
    return sweep.snapshot()


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_text_as_text(folder):
    command = [sys.executable, "-m", "tune_sgd", "report", folder]
    printed = subprocess.run(command, check=True, text=True, capture_output=True)
    assert not printed.stderr
    lines = printed.stdout.splitlines()
    assert [line.split()[0] for line in lines[1:7]] == ["t3", "t2", "t1", "t0", "broken", "wild"]
    assert lines[1].split()[:2] == ["t3", "0.125"]
    assert [line.split("  ")[-1].split()[-1] for line in lines[4:7]] == [
        "early",
        "error",
        "diverged",
    ]

    page = Page(folder / "report.html")
    assert not {"script", "b", "link"} & set(page.tags)
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 6
    order = [
        "Best trial: t3",
        "which has none",
        "Learning curves",
        "Parallel coordinates",
        "Importances",
        "Trials",
        "Errors",
        f"ValueError: {HOSTILE}",
    ]
    places = [page.text.index(text) for text in order]
    assert places == sorted(places)
    assert "reuse_actors" not in page.text


#: Loads the report in a frame, and writes down what the browser made of it.
PROBE = """<iframe src="report.html" width="400" onload="
    const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
    all('summary').forEach(each => each.click());
    document.body.textContent = JSON.stringify({
        images: all('img').filter(each => each.naturalWidth).map(each => each.alt),
        foreign: all('script, b, link').length,
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        text: page.body.innerText,
    })"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser_as_narrow_as_a_phone(folder, tmp_path):
    assert main(["report", str(folder), "--output", str(tmp_path / "report.html")]) == 0
    (tmp_path / "probe.html").write_text(PROBE)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = ["chromium", *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output([*command, (tmp_path / "probe.html").as_uri()])
    (tmp_path / "dom.html").write_bytes(dom)

    seen = json.loads(Page(tmp_path / "dom.html").text)
    titles = [
        "Learning curves",
        "Best score by compute",
        "Hyperparameters",
        "Parallel coordinates",
        "Importances",
        "Time",
    ]
    assert (seen["images"], seen["foreign"], seen["overflow"]) == (titles, 0, 0)
    assert seen["text"].startswith("<b>sweep")
    assert f"Traceback\nValueError: {HOSTILE}" in seen["text"]


def test_watch_keeps_the_page_current_until_ctrl_c(tmp_path, monkeypatch):
    sweep, pages = Sweep(tmp_path), []
    sweep.attempt("first", {}, [2.0], status="RUNNING")

    def while_waiting(seconds):
        pages.append((tmp_path / "report.html").read_text())
        if len(pages) == 2:
            raise KeyboardInterrupt
        sweep.attempt("second", {}, [1.0], status="RUNNING")

    monkeypatch.setattr(time, "sleep", while_waiting)
    assert main(["report", str(sweep.snapshot()), "--watch"]) == 0
    pages.append((tmp_path / "report.html").read_text())
    assert ["Best trial: second" in page for page in pages] == [False, True, True]
    assert ['http-equiv="refresh"' in page for page in pages] == [True, True, False]


def test_watch_waits_for_a_sweep_that_is_about_to_start(tmp_path, monkeypatch):
    def while_waiting(seconds):
        if (tmp_path / "later").exists():
            raise KeyboardInterrupt
        (sweep := Sweep(tmp_path / "later")).fail("a", {}, "ImportError: no module")
        sweep.snapshot()

    monkeypatch.setattr(time, "sleep", while_waiting)
    assert main(["report", str(tmp_path / "later"), "--watch"]) == 0
    assert "ImportError: no module" in Page(tmp_path / "later" / "report.html").text


def test_the_plots_show_the_data_on_axes_that_suit_it(folder):
    experiment = load_experiment(folder)
    panels = {axes.get_xlabel(): axes for axes in experiment.plot_hyperparameters().axes}
    assert (panels["lr"].get_xscale(), panels["dropout"].get_xscale()) == ("log", "linear")
    (axes,) = experiment.plot_learning_curves("val_loss", "min").axes
    assert axes.lines[0].get_ydata().tolist() == [1 / n for n in range(4, 9)]
    assert axes.collections[-1].get_offsets().tolist() == [[2, 1 / 2], [3, 1 / 4], [4, 1 / 6]]
    assert [bar.get_width() for bar in experiment.plot_time().axes[0].patches][:2] == [0, 15]
    assert experiment.plot_schedule("t1").axes[0].lines[0].get_ydata().tolist() == [1e-3] * 4
    (lines,) = experiment.plot_parallel_coordinates().axes[0].collections
    heights = [line[0, 1] for line in reversed(lines.get_segments())]
    assert np.diff(heights) == pytest.approx([heights[1] - heights[0]] * 3), "lr is on a log axis"
    assert heights[0] > heights[1]


def test_the_use_of_workers_is_plotted_over_time(tmp_path):
    sweep = Sweep(tmp_path)
    for trial, first, end, seconds, workers in [
        ("a", 1, 104, 4, 1),
        ("b", 1, 104, 4, 2),
        ("a", 2, 107, 2, 4),
        *(("c", n, 109, 0.25, 2) for n in (1, 2)),
    ]:
        row = {"timestamp": end, "time_this_iter_s": seconds, "num_workers": workers}
        sweep.attempt(trial, {}, [1.0], first, **row)
    experiment = load_experiment(sweep.snapshot())
    workers, trials = (each.get_data().values for each in experiment.plot_workers().axes[0].patches)
    assert workers == pytest.approx([1.5, 3, 3, 3, 1.5, 2, 4, 2, 0, 1])
    assert trials == pytest.approx([1, 2, 2, 2, 1, 0.5, 1, 0.5, 0, 0.5])
    assert main(["report", str(tmp_path)]) == 0
    assert "Workers" in Page(tmp_path / "report.html").text


def test_a_sweep_that_mostly_started_up_is_pointed_to_reuse_actors(tmp_path, capsys):
    sweep = Sweep(tmp_path)
    sweep.attempt("a", {}, [1.0], time_setup_s=9.0)
    assert (
        main(["report", str(sweep.snapshot()), "--output", str(tmp_path / "out" / "r.html")]) == 0
    )
    for text in (capsys.readouterr().out, Page(tmp_path / "out" / "r.html").text):
        assert "90% of the time went to start-up. Pass reuse_actors=True" in text


def test_a_sweep_with_no_result_still_reports_its_errors(tmp_path):
    sweep = Sweep(tmp_path)
    sweep.fail("a", {}, "ImportError: no module")
    assert main(["report", str(sweep.snapshot())]) == 0
    assert "ImportError: no module" in Page(tmp_path / "report.html").text


def test_export(folder, tmp_path):
    history = load_experiment(folder).history
    for name, read in (("h.csv", pd.read_csv), ("h.parquet", pd.read_parquet)):
        assert main(["export", str(folder), str(tmp_path / name)]) == 0
        table = read(tmp_path / name)
        assert list(table) == list(history)
        pd.testing.assert_series_equal(table["val_loss"], history["val_loss"])
        quote = "'" if name == "h.csv" else ""
        assert (table["note"][0], table[f"config/{HOSTILE}"][2]) == (
            f"{quote}@SUM(A1)",
            f"{quote}=1+1",
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report {}/nowhere", "does not exist"),
        ("report {}/trial_t0", "not a Tune experiment"),
        ("report {} --metric=f1", "Unknown metric 'f1'. These are known: "),
        ("report {0} --output={0}", "Is a directory"),
        ("export {} out.xlsx", ".csv or .parquet"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit(folder, capsys, arguments, message):
    assert main([argument.format(folder) for argument in arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
