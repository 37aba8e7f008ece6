"""Turning a sweep file's content into the arguments of `sweep`."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.schedulers import ASHAScheduler

from tune_sgd.errors import SettingsError
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.script.settings import ScriptSettings
from tune_sgd.script.trainable import as_trainable
from tune_sgd.settings.checks import check_count
from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.sources import NAMESPACE
from tune_sgd.sweeps import arguments, front
from tune_sgd.sweeps.spaces import load_space
from tune_sgd.sweeps.sweep_file import number, section
from tune_sgd.trial import function
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.metrics import implied_mode

_KEYS = ("program", "method", "metric", "parameters", "early_terminate", "command", "run_cap")
#: These say where W&B's own service shows the sweep.
_LABELS = ("name", "description", "project", "entity", "controller", "$schema")
_GOALS = {"minimize": "min", "maximize": "max"}
_USUAL_COUNT = 20
_COUNT_BY_THE_CLOCK = 10_000


def plan_of(given: Mapping[str, Any]) -> tuple[type[PoolTrainable], dict[str, Any], dict[str, Any]]:
    """The trainable, the space and the keywords. A mistake is raised here, before Ray starts."""
    # Keys such as "x-defaults" only hold anchors.
    sweep = {key: v for key, v in given.items() if not str(key).startswith(("x-", ".", "_"))}
    section(sweep, "The sweep file", [*_KEYS, NAMESPACE, *_LABELS])
    own = section(sweep.get(NAMESPACE) or {}, NAMESPACE)
    names = [*inspect.signature(front.sweep).parameters][2:]
    settings = {key: value for key, value in own.items() if key not in names}
    space = load_space(sweep | {"parameters": sweep.get("parameters")})
    keywords = _search(sweep, own) | _goal(sweep) | {k: v for k, v in own.items() if k in names}
    if keywords.get("search") == "adaptive" and keywords.get("scheduler") == "asha":
        del keywords["scheduler"]  # It stops trials by itself.
    if "metric" not in keywords:
        raise SettingsError(
            "The sweep needs a metric, as in `metric: {name: val_loss}` or --metric."
        )
    keywords.setdefault("mode", implied_mode(keywords["metric"]))
    for label in {"project", "entity"} & sweep.keys():
        os.environ[f"WANDB_{label.upper()}"] = str(sweep[label])
    program = sweep.get("program")
    if not isinstance(program, str):
        raise SettingsError(f"program is {program!r}. Give the script, as in `program: train.py`.")
    file, _, name = program.rpartition(":")
    if not file.endswith(".py"):
        section(settings, NAMESPACE, [*declarations(ScriptSettings), *names])
        return (
            as_trainable(program, **{"command": sweep.get("command"), **settings}),
            space,
            keywords,
        )
    found = _imported(Path(settings.pop("working_folder", "."), file), name)
    if isinstance(found, type) and issubclass(found, PoolTrainable):
        section(settings, NAMESPACE, [*declarations(found._settings_class), *names])
        return found, space | ({NAMESPACE: settings} if settings else {}), keywords
    section(settings, NAMESPACE, [*declarations(FunctionSettings), *names])
    return function.as_trainable(found, **settings), space, keywords


def _search(sweep: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    method = sweep.get("method", "random")
    if method not in ("grid", "random", "bayes"):
        raise SettingsError(f"method is {method!r}. Give grid, random or bayes.")
    count = None if sweep.get("run_cap") is None else check_count("run_cap", sweep["run_cap"])
    rule = None if sweep.get("early_terminate") is None else _rule(sweep["early_terminate"])
    has_budget = bool(own.get("budget") or own.get("time_budget_s"))
    if method == "bayes" or (own.get("budget") and "method" not in sweep):
        # As at W&B, trials that have neither a rule nor a budget run to their ends.
        first = None if has_budget or own.get("scheduler") else arguments.NO_LIMIT
        return {
            "search": "adaptive",
            "max_trials": count or (None if has_budget else _USUAL_COUNT),
            "min_iterations": rule[0] if rule else first,
        }
    if own.get("budget"):
        raise SettingsError(f"A budget needs method: bayes, but the method is {method}.")
    keywords: dict[str, Any] = {"max_trials": count}
    if method == "random":
        keywords = {"num_samples": count or (_COUNT_BY_THE_CLOCK if has_budget else _USUAL_COUNT)}
    if rule:
        keywords["scheduler"] = ASHAScheduler(
            grace_period=rule[0], reduction_factor=rule[1], max_t=arguments.NO_LIMIT
        )
    return keywords


def _goal(sweep: Mapping[str, Any]) -> dict[str, Any]:
    if sweep.get("metric") is None:
        return {}
    metric = section(sweep["metric"], "metric", ["name", "goal", "target", "impute"])
    if not isinstance(metric.get("name"), str):
        raise SettingsError(
            f"metric.name is {metric.get('name')!r}. Give the name of a logged value."
        )
    keywords = {"metric": metric["name"]}
    if "goal" in metric:
        if not isinstance(metric["goal"], str) or metric["goal"] not in _GOALS:
            raise SettingsError(f"metric.goal is {metric['goal']!r}. Give minimize or maximize.")
        keywords["mode"] = _GOALS[metric["goal"]]
    return keywords | ({"target": number(metric, "target", "metric")} if "target" in metric else {})


def _rule(given: Any) -> tuple[int, float]:
    """The first iteration at which trials are judged, and the factor to the next."""
    name = "early_terminate"
    rule = section(given, name, ["type", "eta", "strict", "min_iter", "max_iter", "s"])
    if rule.get("type") != "hyperband":
        raise SettingsError(f"{name}.type is {rule.get('type')!r}. Give hyperband.")
    if (eta := number(rule, "eta", name, default=3)) <= 1:
        raise SettingsError(f"{name}.eta is {eta}. It must be above 1.")
    if "max_iter" in rule and "min_iter" not in rule:
        first = max(1, int(number(rule, "max_iter", name) / eta ** number(rule, "s", name)))
    else:
        first = check_count(f"{name}.min_iter", number(rule, "min_iter", name))
    return first, eta


def _imported(file: Path, name: str) -> Any:
    if not file.is_file():
        raise SettingsError(f"program cannot be used: there is no file {file.resolve()}.")
    # The replicas import it too, and its neighbours.
    folder = str(file.parent.resolve())
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    module = importlib.import_module(file.stem)
    # As for a script's own functions, since a Ray that runs already has another path.
    cloudpickle.register_pickle_by_value(module)
    if not callable(getattr(module, name, None)):
        raise SettingsError(
            f"program cannot be used: {file} has no function or trainable {name!r}."
        )
    return getattr(module, name)
