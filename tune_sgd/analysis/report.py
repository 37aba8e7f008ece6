"""The leaderboard, and the one-page HTML report."""

import base64
import contextlib
import html
import io
import re
import warnings
import zlib
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from tune_sgd.analysis import comparing
from tune_sgd.analysis.edges import edge_note
from tune_sgd.analysis.result_table import Goal, ResultTable
from tune_sgd.analysis.text import shown
from tune_sgd.errors import OUT_OF_MEMORY, SettingsError, TuneSGDError
from tune_sgd.storage import history
from tune_sgd.utils.files import COMMAND_FILE, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 50
_NOTEBOOK_ROWS = 10
_MOST_TRACEBACKS = 20
_MOST_ERROR_LINES = 60
_COMPANIONS = ("val_loss", "val_accuracy")
#: Begins a page's last line, which has the checksum of the rest.
_SIGNATURE = b"\n<!-- tune_sgd "
#: Earlier releases signed no page, so theirs are known by a line of their style.
_RELEASED_STYLE = b".quiet, dt { color: #5d6776; }"
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception)\w*(\(\w+\))?: .+", re.MULTILINE)


def goal_of(results: ResultTable, metric: str | None, mode: str | None) -> Goal | None:
    """The goal, or None if no trial has a score. The errors are then still worth a report."""
    try:
        goal = results.goal(metric, mode)
        results.ranked(goal)
    except SettingsError:
        raise
    except TuneSGDError:
        return None
    return goal


def leaderboard(results: ResultTable, goal: Goal | None) -> pd.DataFrame:
    """Each trial at its best row, best first, as text. Those with no score come last."""
    trials = results.trials.set_index("trial_id")
    status = trials["status"].str.lower().replace({"terminated": "finished"})
    if "training_iteration" in trials:
        early = trials["training_iteration"] < trials["training_iteration"].max()
        status = status.mask(early & (status == "finished"), "stopped early")
    if results.folder.ledger is not None:
        ends = {name: each.outcome for name, each in results.folder.ledger.trials.items()}
        status = trials.index.to_series().map(ends).fillna(status)
    if "diverged" in trials:
        status = status.mask(trials["diverged"].eq(True), "diverged")
    status = status.mask(
        trials["error"].map(str).str.contains(OUT_OF_MEMORY, regex=False), "out of memory"
    )
    if goal is None:
        return pd.DataFrame({"trial": trials.index, "status": status.to_numpy()})
    best = results.leaders(goal).set_index("trial_id")
    unscored = trials.drop(best.index)
    scores = list(dict.fromkeys([goal.metric, *(name for name in _COMPANIONS if name in best)]))
    configs = pd.concat([best[results.searched], unscored.reindex(columns=results.searched)])
    columns = {
        "trial": configs.index.to_series(),
        **{name: best[name] for name in scores},
        "at iteration": best["training_iteration"],
        "of": trials["training_iteration"],
        **{name: configs[name] for name in results.searched},
        "status": status,
    }
    table = pd.DataFrame({name: column.reindex(configs.index) for name, column in columns.items()})
    table = table.rename(columns=lambda name: name.removeprefix("config/"))
    return table.map(shown).reset_index(drop=True)


def hint(results: ResultTable) -> str | None:
    seconds = results.time_spent()
    share = seconds["start-up and restores"] / (sum(seconds.values()) or 1)
    if share <= 0.5:
        return None
    start = f"{share:.0%} of the time went to start-up."
    rows = results.rows
    shares_actors = "pid" in rows and rows["pid"].nunique() < rows["trial_id"].nunique()
    if shares_actors or results.folder.ledger is not None:
        return f"{start} reuse_actors is already on, so a longer sweep would spread that cost."
    return f"{start} Pass reuse_actors=True, so that each trial takes over the last one's replicas."


def winner(results: ResultTable, goal: Goal) -> str:
    best = _best(results, goal)
    config = ", ".join(f"{name}={value}" for name, value in best["config"].items())
    place = f"trial {best['trial']}, iteration {best['iteration']}"
    line = f"Best {goal.metric}: {best['score']} ({place})"
    lines = [line, config and f"  with {config}", best["schedule"], best["edge"]]
    lines.append(results.confirmed(goal) and best["verdict"])
    return "\n".join(filter(None, lines))


def for_notebook(results: ResultTable) -> str:
    table = leaderboard(results, goal_of(results, None, None))
    title = f"<b>{html.escape(results.folder.name)}</b>: {len(table)} trials, best first"
    return f"<p>{title}</p>{table.head(_NOTEBOOK_ROWS).to_html(index=False, border=0)}"


def path_in(folder: Path) -> Path:
    """report.html, unless the user has written or edited a file of that name."""
    usual = folder / "report.html"
    if not usual.exists():
        return usual
    content = usual.read_bytes()
    body, is_signed, _ = content.rpartition(_SIGNATURE)
    is_ours = content == _signed(body) if is_signed else _RELEASED_STYLE in content
    return usual if is_ours else folder / "tune_sgd_report.html"


def _signed(body: bytes) -> bytes:
    return b"%b%b%08x -->\n" % (body, _SIGNATURE, zlib.crc32(body))


def write(
    results: ResultTable, goal: Goal | None, path: Path, refresh_s: int | None = None
) -> None:
    """With `refresh_s`, a browser loads the page again that often."""
    text = page(results, goal, refresh_s)
    with replacing(path) as partial:
        partial.write_bytes(_signed(text.encode(errors="replace")))


def page(results: ResultTable, goal: Goal | None, refresh_s: int | None = None) -> str:
    table = leaderboard(results, goal)
    status = table.iloc[:, -1]
    template = resources.files("tune_sgd.analysis").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        name=results.folder.name,
        refresh_s=refresh_s,
        trials=len(table),
        results=len(results.rows),
        statuses=status.value_counts().to_dict(),
        goal=goal,
        best=goal and _best(results, goal),
        figures=_figures(results, goal) if goal else [],
        confirmed=_confirmed_rows(results, goal) if goal else [],
        hint=hint(results),
        columns=list(table.columns),
        rows=table.head(_MOST_ROWS).to_numpy().tolist(),
        errors=_errors(results),
    )


def _best(results: ResultTable, goal: Goal) -> dict[str, Any]:
    number = results.winner(goal)
    row = results.rows.iloc[number]
    _, checkpoint, caveat = results.best_saved(goal)
    config = history.hyperparameters(results.attempt_of(number).config)
    return {
        "trial": row["trial_id"],
        "iteration": row["training_iteration"],
        "score": shown(row[goal.metric]),
        "others": {
            n: shown(row[n]) for n in (*_COMPANIONS, "train_loss") if n in row and n != goal.metric
        },
        "config": {
            name: shown(value)
            for name, value in config.items()
            if f"config/{name}" in results.searched or not isinstance(value, history.ObjectName)
        },
        "checkpoint": checkpoint and f"{checkpoint.trial_folder}/{checkpoint.name}",
        "is_script": any(COMMAND_FILE in each.entries for each in results.folder.trials),
        "caveat": caveat,
        "edge": edge_note(results, goal, number),
        "schedule": _schedule_note(results, number),
        "verdict": _verdict(results, goal),
    }


def _schedule_note(results: ResultTable, row: int) -> str | None:
    rows = results.ancestry(row)
    values = rows[results.searched].map(repr)
    is_other = values.ne(values.iloc[-1])
    if not len(earlier := rows[is_other.any(axis=1)]):
        return None
    last = earlier.iloc[-1]
    return (
        f"Up to iteration {last['training_iteration']}, in trial {last['trial_id']}, it trained "
        "with other values. lineage shows them, and refit repeats them."
    )


def _verdict(results: ResultTable, goal: Goal) -> str | None:
    """What `confirm` has found of the winner."""
    if not (configs := results.confirmed(goal)):
        is_outdated = results.confirmation.get("metric") == goal.metric
        return (
            "The sweep has found a new best since confirm. Run it again." if is_outdated else None
        )
    first, *others = configs
    mean = f"Confirmed on {first['count']} fresh seeds, with a mean of {shown(first['mean'])}."
    if not any(each["std"] for each in configs):
        return "Each seed gave the same score, so confirm could measure no noise."
    if ties := sum(each["within_noise"] for each in others):
        tie = f"Its lead over {ties} of the {len(others)} other configs is within noise."
        return f"{mean} {tie}" + (
            " So few seeds show only a very large gap." if first["count"] < 5 else ""
        )
    return f"{mean} Its lead is more than noise." if others else mean


def _confirmed_rows(results: ResultTable, goal: Goal) -> list[dict[str, str]]:
    rows = []
    for each in results.confirmed(goal):
        config = results.rows[results.searched].iloc[each["row"]]
        cells = {"trial": each["trial_id"], "mean": each["mean"]}
        cells |= {"within noise": "yes" if each["within_noise"] else "no"}
        cells |= {"std": each["std"], "seeds": each["count"]}
        cells |= {"at iteration": each["training_iteration"]}
        cells |= {str(name).removeprefix("config/"): value for name, value in config.items()}
        rows.append({name: "-" if v is None else shown(v) for name, v in cells.items()})
    return rows


def _figures(results: ResultTable, goal: Goal) -> list[tuple[str, str, str]]:
    # Only now, since matplotlib takes most of a second to import.
    from tune_sgd.analysis import plots

    broken = " A curve breaks where a trial took over other weights." if results.jumps else ""
    note = f"The three best are in colour.{broken}"
    figures = [("Learning curves", note, plots.learning_curves(results, goal))]
    note = "If the line still moves at its end, more compute would find a better model."
    figures.append(("Best score by compute", note, plots.best_so_far(results, goal)))
    if results.mutations:
        lineage = results.ancestry(results.winner(goal))
        note = "The hyperparameters that led to the best weights, across the trials that held them."
        figures.append(("Schedule", note, plots.schedule(results, lineage)))
    if results.searched:
        note = "Each trial at its best iteration. A large, dark dot has trained for long."
        figures.append(("Hyperparameters", note, plots.hyperparameters(results, goal)))
    if len(results.searched) > 1:
        note = "A line for each trial, through its hyperparameters and its best score."
        figures.append(("Parallel coordinates", note, plots.parallel_coordinates(results, goal)))
        # There may be too few trials, or no Optuna.
        with contextlib.suppress(TuneSGDError):
            shares = comparing.importances(results, goal, None)
            note = f"Shares of the variance of {shares.name}, before any trial was stopped."
            figures.append(("Importances", note, plots.importances(shares)))
    figures.append(("Time", "Summed over all trials.", plots.time_spent(results.time_spent())))
    use = results.workers_in_use()
    if len(use) > 1:
        note = "Those that were in an iteration. Start-up, saving and pauses count as idle."
        figures.append(("Workers", note, plots.workers(use)))
    return [(title, note, _png(figure)) for title, note, figure in figures]


def _png(figure: "Figure") -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=160)
    return base64.b64encode(buffer.getvalue()).decode()


def _errors(results: ResultTable) -> list[dict[str, Any]]:
    """The errors, with trials that ended in the same words together."""
    groups: dict[str, dict[str, Any]] = {}
    for trial in results.states:
        if text := trial.error:
            lines = [match[0] for match in _EXCEPTION.finditer(text)] or text.splitlines()
            tail = "\n".join(line[:500] for line in text.splitlines()[-_MOST_ERROR_LINES:])
            first: Any = {"summary": lines[-1][:300], "text": tail, "trials": []}
            group = groups.setdefault(lines[-1], first)
            group["trials"].append(trial.trial_id)
    ordered = sorted(groups.values(), key=lambda group: -len(group["trials"]))
    return ordered[:_MOST_TRACEBACKS] + [each | {"text": ""} for each in ordered[_MOST_TRACEBACKS:]]
