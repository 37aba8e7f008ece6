"""The sweep file and the command line, up to where Ray would start."""

import math
import sys

import numpy as np
import pytest
from scipy import stats

from tune_sgd import SettingsError, load_space
from tune_sgd.cli import _parser, main, options
from tune_sgd.cli.plan import plan_of
from tune_sgd.script import command, sources
from tune_sgd.script.messages import PrintedMetrics

FILE = """\
# Café
program: train.py
method: random
x-range: &range {distribution: log_uniform_values, min: 1e-4, max: 1.0e-1}
metric: {name: loss, goal: maximize, target: 1e-2}
parameters:
  lr: *range
  decay: {<<: *range, max: 1e+0}
  layers: {min: 1, max: 3}
  net:
    parameters:
      act: {values: [relu, 2e-3, "1e-3"]}
      size: {value: 8}
early_terminate: {type: hyperband, max_iter: 27, s: 2}
run_cap: 7
tune_sgd: {num_workers: 2, max_iterations: 5}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tune_sgd.sweeps.execution._start_ray", lambda: pytest.fail("Ray started"))
    (tmp_path / "train.py").write_text("print(1)")


def planned(*words, script=()):
    args = _parser().parse_args(["run", *words])
    args.script = list(script)
    return plan_of(options.sweep_of(args))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_the_same_however_it_is_saved(tmp_path, encoding):
    (tmp_path / "my.yaml").write_text(FILE, encoding, newline="\r\n")
    trainable, space, keywords = planned("my.yaml")
    assert [(space[k].lower, space[k].upper) for k in ("lr", "decay", "layers")] == [
        (1e-4, 0.1),
        (1e-4, 1),
        (1, 4),
    ]
    assert (space["net"]["act"].categories, space["net"]["size"]) == (["relu", 0.002, "1e-3"], 8)
    scheduler = keywords.pop("scheduler")
    assert [milestone for milestone, _ in scheduler._brackets[0]._rungs][-2:] == [9, 3]
    goal = {"metric": "loss", "mode": "max", "target": 0.01, "path": "results/my"}
    assert keywords == goal | {"num_samples": 7, "max_iterations": 5}
    assert trainable._bound.values["num_workers"] == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("run_cap", "runcap", "unknown key 'runcap'. Did you mean 'run_cap'"),
        ("method: random", "method: randm", "method is 'randm'"),
        (
            "method: random",
            "method: grid",
            "parameters.lr is log_uniform_values, of which there is no",
        ),
        ("log_uniform_values", "loguniform", "parameters.lr.distribution has the unknown key"),
        ("min: 1, max: 3", "min: 1, mx: 3", "parameters.layers has the unknown key 'mx'"),
        ("min: 1, max: 3", "min: 4, max: 3", "parameters.layers.min is above"),
        ("min: 1e-4", "min: 0", "parameters.lr.min is 0"),
        ("{value: 8}", "8", "parameters.net.size is 8. Write it as {value: 8}"),
        ("  decay:", "  lr:", "the key 'lr' is there twice at line 8"),
        ("  layers", "\tlayers", "no valid YAML"),
        ("maximize", "max", "metric.goal is 'max'"),
        ("s: 2", "eta: 2", "early_terminate.s is missing"),
        ("num_workers", "workers", "tune_sgd has the unknown key 'workers'"),
        ("run_cap: 7", "command: ['${python}']", "command's macro='${python}'"),
        ("train.py", "trian.py", "there is no file"),
        ("run_cap: 7", "x-loop: &a [*a]", "more than 100,000 values"),
    ],
)
def test_a_mistake_is_named_with_its_key(tmp_path, capsys, old, new, words):
    (tmp_path / "my.yaml").write_text(FILE.replace(old, new))
    assert main(["run", "my.yaml"]) == 1
    assert words in capsys.readouterr().err


E = math.e
ORACLES = {
    "uniform": ({"min": 1, "max": 3}, stats.uniform(1, 2)),
    "log_uniform": ({"min": 0, "max": 2}, stats.loguniform(1, E**2)),
    "inv_log_uniform": ({"min": 0, "max": 2}, stats.loguniform(E**-2, 1)),
    "inv_log_uniform_values": ({"min": 1, "max": 9}, stats.loguniform(1, 9)),
    "normal": ({"mu": 2, "sigma": 3}, stats.norm(2, 3)),
    "log_normal": ({}, stats.lognorm(1)),
    "beta": ({"a": 2, "b": 5}, stats.beta(2, 5)),
    "q_beta": ({"a": 2, "b": 5, "q": 0.01}, stats.beta(2, 5)),
    "q_uniform": ({"min": 3, "max": 999, "q": 8}, stats.uniform(3, 996)),
    "q_log_uniform": ({"min": 6, "max": 9}, stats.loguniform(E**6, E**9)),
    "q_log_uniform_values": ({"min": 400, "max": 9000, "q": 8}, stats.loguniform(400, 9000)),
    "q_normal": ({"sigma": 100}, stats.norm(0, 100)),
    "q_log_normal": ({"mu": 7}, stats.lognorm(1, scale=E**7)),
}


def drawn(parameter, count=2000):
    rng = np.random.default_rng(0)
    domain = load_space({"x": parameter})["x"]
    return [domain.sample(random_state=rng) for _ in range(count)]


@pytest.mark.parametrize("kind", ORACLES)
def test_each_distribution_is_scipys(kind):
    given, oracle = ORACLES[kind]
    values = drawn({"distribution": kind, **given})
    assert stats.kstest(values, oracle.cdf).statistic < 0.04
    if kind.startswith("q_") and isinstance(step := given.get("q", 1), int):
        assert all(type(each) is int and not each % step for each in values)


def test_integers_include_both_ends_and_probabilities_count():
    assert set(drawn({"min": 1, "max": 3})) == {1, 2, 3}
    values = drawn({"values": ["a", "b", "c"], "probabilities": [0.8, 0.2, 0]})
    assert (round(values.count("a") / 2000, 1), values.count("c")) == (0.8, 0)


def test_optuna_searches_a_files_own_distributions():
    from tune_sgd.sweeps.arguments import checked_search

    size = {"distribution": "q_log_uniform_values", "min": 8, "max": 256, "q": 8}
    kind = {"values": [1, 2], "probabilities": [0.5, 0.5]}
    search = checked_search("optuna", 0)
    search.set_search_properties(
        "loss", "min", load_space({"a": {"parameters": {"size": size}}, "kind": kind})
    )
    sizes = {search.suggest(str(n))["a"]["size"] for n in range(20)}
    assert len(sizes) > 5
    assert sizes <= set(range(8, 257, 8))


def test_the_macros_give_what_wandbs_do():
    utils = pytest.importorskip("wandb.sdk.launch.sweeps.utils")
    config = {"lr": 1e-05, "name": "a b", "on": True, "off": False, "none": None, "list": [1, 2]}
    theirs = utils.create_sweep_command_args({"args": {k: {"value": v} for k, v in config.items()}})
    for name in theirs.keys() - {"args_dict"}:
        assert command.expanded([f"${{{name}}}"], "train.py", config, "", "") == theirs[name]


def test_ranges_among_a_scripts_arguments():
    script = ["python", "train.py", "--epochs=5", "--lr=loguniform(1e-4, 0.1)", "--act"]
    script += ["choice(relu, 007, 2)", "+net.depth=randint(1, 4)", "dir=${oc.env:HOME}/x"]
    trainable, space, keywords = planned("--metric=val_loss", "--count=3", script=script)
    assert (space["act"].categories, space["net.depth"].upper) == (["relu", "007", 2], 4)
    assert (keywords["num_samples"], keywords["path"]) == (3, "results/train")
    config = {"lr": 0.5, "act": "relu", "net.depth": 2}
    words = command.expanded(trainable._bound.values["command"], "train.py", config, "", "")
    assert words == [*script[:3], "--lr=0.5", "--act", "relu", "+net.depth=2", script[-1]]


def test_a_misspelt_range_is_no_constant():
    with pytest.raises(SettingsError, match=r"Write loguniform\("):
        planned("--metric=loss", script=["train.py", "--lr=log_uniform(1e-2, 1)"])
    assert not planned("--metric=loss", script=["train.py", "--net=resnet(18)"])[1]


def test_a_pattern_has_one_group_for_its_number():
    for pattern in (r"\((\d+(\.\d+)?)\)", r"(?:a|b)[()] (?P<n>\S+)"):
        planned("--metric=loss", f"--pattern={pattern}", script=["train.py"])
    with pytest.raises(SettingsError, match="Only the number"):
        planned("--metric=loss", r"--pattern=acc (\S+) loss (\S+)", script=["train.py"])


@pytest.mark.parametrize(
    ("options", "trials", "first_rung"),
    [(["--budget=50"], None, None), (["--method=bayes"], 20, 4**15)],
)
def test_bayes_stops_trials_only_if_told_to(options, trials, first_rung):
    keywords = planned("--metric=loss", *options, script=["train.py", "--x=uniform(0, 1)"])[2]
    assert keywords["search"] == "adaptive"
    assert (keywords["max_trials"], keywords["min_iterations"]) == (trials, first_rung)


@pytest.mark.parametrize(
    ("metric", "mode", "target"), [("loss", "max", 0.01), ("val_loss", "min", None)]
)
def test_the_files_goal_holds_for_the_files_metric(tmp_path, metric, mode, target):
    (tmp_path / "my.yaml").write_text(FILE)
    keywords = planned("my.yaml", f"--metric={metric}")[2]
    assert (keywords["metric"], keywords["mode"], keywords.get("target")) == (metric, mode, target)


def test_torchrun_in_a_command_becomes_the_trials_workers():
    trainable, _, _ = planned(
        "--metric=loss", script=["torchrun", "--nproc_per_node=3", "train.py", "-x"]
    )
    values = trainable._bound.values
    assert values["num_workers"] == 3
    assert command.expanded(values["command"], "", {}, "", "") == [sys.executable, "train.py", "-x"]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("loss: 0.35.", 0.35),
        ("loss: 1e-05, next", 1e-5),
        ("step-1 -2e3 loss: -0.5", -0.5),
        ("nan loss: inf", math.inf),
        ("loss: 3\rloss: 2\r\n", 2),
        ("[tune-metric]: {'loss': -inf}", -math.inf),
        ("loss: information", None),
    ],
)
def test_a_printed_number_is_read_whole(line, value):
    assert PrintedMetrics({"loss": r"loss: ([\d.]+)"}).of(line).get("loss") == value


@pytest.mark.parametrize(
    ("source", "is_read"),
    [
        ("import wandb\nrun = wandb.init()\nOptimizer(rate=wandb.config.lr)", False),
        ("parser.add_argument('--lr')\nparser.parse_known_args()", False),
        ("parser.add_argument('--rate')\nparser.parse_known_args()", True),
        ("import wandb\nOptimizer(**wandb.config)", True),
        ("import wandb, lib\nconfig = wandb.config\nlib.train(config)", True),
        ("import wandb, neighbour\nprint(wandb.config.lr)", True),
        ("from installed import main\nmain()", True),
    ],
)
def test_a_key_that_a_script_is_sure_to_ignore(tmp_path, source, is_read):
    (tmp_path / "neighbour.py").write_text("print(settings.rate)")
    (tmp_path / "train.py").write_text(source)
    assert (not sources.unread(tmp_path / "train.py", [("rate",)])) == is_read


def test_a_space_that_is_no_parameter_is_refused():
    with pytest.raises(SettingsError, match=r"parameters.lr.max is missing"):
        load_space({"lr": {"min": 0}})
