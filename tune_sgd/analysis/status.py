"""How a sweep stands, from its ledger alone. It imports no pandas, so that it answers at once."""

import collections
from pathlib import Path
from typing import Any

from tune_sgd.analysis.text import shown
from tune_sgd.storage import commands, heartbeat, history
from tune_sgd.storage.ledger import Ledger, read_ledger
from tune_sgd.utils.metrics import score_of

_LEADERS = 10


class Status(dict[str, Any]):
    """What `tune-sgd status --json` prints. It shows itself as that command's text."""

    def __repr__(self) -> str:
        process = self["process"]
        state = "is not running"
        if process:
            state = f"is running on {process['host']}, as process {process['pid']}"
        counts = ", ".join(f"{count} {name}" for name, count in self["counts"].items())
        lines = [
            f"{self['path']} {state}.",
            f"Trials: {_part(self['trials'], self['planned_trials'])}"
            + f" ({counts})" * any(counts),
            f"Iterations: {_part(self['iterations'], self['budget'])}",
        ]
        if self["waiting_commands"]:
            lines.append(f"Commands that wait: {self['waiting_commands']}")
        lines += _table("Running", self["running"], self["metric"])
        lines += _table("Leaderboard", self["leaderboard"], self["metric"])
        return "\n".join(lines)


def status_of(folder: Path) -> Status:
    ledger = read_ledger(folder)
    goal = ledger.about.get("arguments", {})
    beat = heartbeat.read(folder)
    hosts = beat["trials"] if beat else {}
    hosts = {n: hosts[n] for n, trial in ledger.trials.items() if n in hosts and not trial.end}
    idle = "waiting" if beat else "unfinished"
    states = {n: t.outcome or ("running" if n in hosts else idle) for n, t in ledger.trials.items()}
    configs = _searched_values(ledger)
    results = [e for e in ledger.events if e["event"] == "saved" and e["is_new"]]
    scored = [e for e in results if score_of(e["result"], goal["metric"]) is not None]
    scored.sort(key=lambda e: e["result"][goal["metric"]], reverse=goal.get("mode") == "max")
    best: dict[str, dict[str, Any]] = {}
    for event in scored:
        best.setdefault(event["id"], event["result"])

    def row(name: str, result: dict[str, Any], **more: Any) -> dict[str, Any]:
        place = {"trial_id": name, "iteration": result.get("training_iteration", 0)}
        return place | {"score": score_of(result, goal["metric"]), **more, "config": configs[name]}

    latest = {name: ledger.trials[name].result for name in hosts}
    added = {n for n, trial in ledger.trials.items() if trial.command}
    planned = ledger.limits.get("trials")
    budget = ledger.limits.get("budget")
    return Status(
        path=str(folder),
        is_running=beat is not None,
        process=beat and {"host": beat["host"], "pid": beat["pid"]},
        metric=goal.get("metric"),
        mode=goal.get("mode"),
        trials=len(ledger.trials),
        planned_trials=planned and planned + len(added),
        counts=dict(collections.Counter(states.values())),
        iterations=sum(not budget or event["id"] not in added for event in results),
        budget=budget,
        waiting_commands=sum(each.stem not in ledger.commands for each in commands.waiting(folder)),
        running=[
            row(name, result, host=hosts[name], workers=result.get("num_workers"))
            for name, result in latest.items()
        ],
        leaderboard=[row(name, best[name], status=states[name]) for name in [*best][:_LEADERS]],
    )


def _searched_values(ledger: Ledger) -> dict[str, dict[str, Any]]:
    """By trial, the hyperparameters that are not the same in all."""
    configs = {
        name: history.hyperparameters(history.decode(trial.config))
        for name, trial in ledger.trials.items()
    }
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    varied = [key for key in keys if len({repr(each.get(key)) for each in configs.values()}) > 1]
    return {name: {key: each.get(key) for key in varied or keys} for name, each in configs.items()}


def _part(done: int, whole: int | None) -> str:
    return f"{done} of {whole}" if whole else str(done)


def _table(title: str, rows: list[dict[str, Any]], metric: str) -> list[str]:
    if not rows:
        return []
    iteration = "iteration" if title == "Running" else "best at"
    names = {"score": metric, "trial_id": "trial", "iteration": iteration}
    own = [key for key in rows[0] if key != "config"]
    cells = [[names.get(key, key) for key in own]]
    cells[0] += rows[0]["config"]
    for row in rows:
        cells.append(["-" if row[key] is None else shown(row[key]) for key in own])
        cells[-1] += map(shown, row["config"].values())
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", title, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)]
