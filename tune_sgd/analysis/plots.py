"""The plots of a sweep. They use no pyplot, so they need no display and leave no global state."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from tune_sgd.analysis import pareto
from tune_sgd.analysis.result_table import Goal, ResultTable

_LEADERS = ("#1d62c9", "#e07b00", "#1a9467")
_GREY = "#a9b1bd"
_INK = "#39414d"
_WIDTH = 9.5
_EARLY = "stopped early"
_TRAINED = "iterations trained"
_SCHEDULE_LABELS = ("other trials", "this lineage", "cloned into another trial")
_MOST_CURVES = 300
_MOST_PANELS = 12
_MOST_CATEGORIES = 12


def learning_curves(results: ResultTable, goal: Goal) -> Figure:
    figure, (axes,) = _panels(1, height=4.0)
    ranking = results.leaders(goal)["trial_id"].tolist()
    scores = results.rows[goal.metric].to_numpy(float)
    curves = _curves(results, _thinned(ranking), scores)
    others = [piece for trial in list(curves)[len(_LEADERS) :] for piece in curves[trial]]
    alpha = _opacity(len(curves))
    axes.add_collection(LineCollection(others, colors=_GREY, linewidths=0.9, alpha=alpha))
    for place, (trial, colour) in enumerate(zip(curves, _LEADERS, strict=False)):
        for number, piece in enumerate(curves[trial]):
            label = None if number else _text(f"{place + 1}. {trial}")
            style: Any = {"color": colour, "linewidth": 1.4 if place else 2.2, "zorder": 5 - place}
            style |= {"marker": "o" if len(piece) == 1 else None, "markersize": 3}
            axes.plot(*piece.T, label=label, **style)

    trials = results.trials
    ended = trials[trials["trial_id"].isin(curves) & trials["status"].isin(["TERMINATED", "ERROR"])]
    early = ended[ended["training_iteration"] < results.rows["training_iteration"].max()]
    if len(early):
        marker: Any = {"marker": "x", "s": 26, "linewidths": 1.1, "color": _INK, "zorder": 6}
        axes.scatter(early["training_iteration"], early[goal.metric], **marker, label=_EARLY)
    axes.autoscale_view()
    _scale_scores(axes, scores, goal)
    _count_iterations(axes)
    axes.set_ylabel(_text(goal.metric))
    shown = f"{len(curves)} of {len(ranking)} trials" if len(curves) < len(ranking) else None
    figure.legend(loc="outside upper right", ncols=4, frameon=False, title=shown)
    return figure


def hyperparameters(results: ResultTable, goal: Goal) -> Figure:
    leaders = results.leaders(goal)
    names = results.searched[:_MOST_PANELS]
    figure, panels = _panels(len(names), height=2.9, share_y=True)
    scores = leaders[goal.metric].to_numpy(float)
    lengths = _lengths(results, leaders)
    for index, (axes, name) in enumerate(zip(panels, names, strict=False)):
        places = _place_on(axes.xaxis, leaders[name])
        dots: Any = {"s": _dot_areas(lengths, lengths.max()), "c": _shades(lengths, lengths.max())}
        axes.scatter(places, scores, linewidths=0, **dots)
        for place, score, colour in list(zip(places, scores, _LEADERS, strict=False))[::-1]:
            axes.scatter([place], [score], s=110, color="none", edgecolors=colour, linewidths=1.8)
        axes.set_xlabel(_text(name.removeprefix("config/")))
        if index % _columns(len(names)) == 0:
            axes.set_ylabel(_text(f"best {goal.metric}"))
    _scale_scores(panels[0], scores, goal)
    if names and lengths.min() < lengths.max():
        known = np.unique(lengths)
        for length in known[np.unique(np.linspace(0, len(known) - 1, 4).round().astype(int))]:
            area, shade = (each(np.array([length]), known[-1]) for each in (_dot_areas, _shades))
            panels[0].scatter([], [], s=area, c=shade, linewidths=0, label=f"{length:g}")
        figure.legend(loc="outside upper right", ncols=4, frameon=False, title=_TRAINED)
    return figure


def best_so_far(results: ResultTable, goal: Goal) -> Figure:
    figure, (axes,) = _panels(1, height=3.0)
    scores = np.full(len(results.rows), np.nan)
    valid = results.ranked(goal)
    scores[valid] = results.rows[goal.metric].to_numpy(float)[valid]
    scores = scores[results.in_order_of_arrival()]
    best = goal.sign * np.fmin.accumulate(goal.sign * scores)
    spent = np.arange(1, len(scores) + 1)
    axes.step(spent, best, where="post", color=_LEADERS[0], linewidth=2.2)
    # The first few scores would flatten all later gains.
    later = best[len(best) // 20 :]
    if (span := np.nanmax(later) - np.nanmin(later)) > 0:
        axes.set_ylim(np.nanmin(later) - span / 10, np.nanmax(later) + span / 2)
    _count_iterations(axes)
    axes.set(xlabel="iterations of all trials", ylabel=_text(f"best {goal.metric}"))
    return figure


def schedule(results: ResultTable, lineage: pd.DataFrame) -> Figure:
    names = results.searched[:_MOST_PANELS]
    figure, panels = _panels(len(names), height=2.9)
    rows = results.rows
    trials = _thinned(rows["trial_id"].unique().tolist())
    steps = lineage["training_iteration"].to_numpy()
    handovers = np.flatnonzero(lineage["trial_id"].ne(lineage["trial_id"].shift()))[1:]
    for index, (axes, name) in enumerate(zip(panels, names, strict=False)):
        places = _place_on(axes.yaxis, pd.concat([rows[name], lineage[name]]))
        everyone, own = np.split(places, [len(rows)])
        curves = _curves(results, trials, everyone)
        # A row's values held through the iteration that ends at it.
        pieces = [np.vstack([p[0] - (1, 0), p]) for trial in curves.values() for p in trial]
        labels = [None] * 3 if index else _SCHEDULE_LABELS
        faint: Any = {"colors": _GREY, "linewidths": 0.9, "alpha": 0.7}
        axes.add_collection(LineCollection(pieces, label=labels[0], **faint))
        line: Any = {"color": _LEADERS[0], "linewidth": 2.2, "label": labels[1]}
        axes.step([steps[0] - 1, *steps], [own[0], *own], **line)
        dot: Any = {"s": 26, "color": "white", "edgecolors": _LEADERS[0], "zorder": 3}
        axes.scatter(steps[handovers] - 1, own[handovers], label=labels[2], **dot)
        axes.set_title(_text(name.removeprefix("config/")), fontsize=10, color=_INK)
        _count_iterations(axes)
    if names:
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def parallel_coordinates(results: ResultTable, goal: Goal) -> Figure:
    leaders = results.leaders(goal)
    names = results.searched[:_MOST_PANELS]
    leaders = leaders[leaders["trial_id"].isin(_thinned(leaders["trial_id"].tolist()))]
    figure, (axes,) = _panels(min(1, len(names)), height=3.4)
    if not names:
        return figure
    lengths = _lengths(results, leaders)
    if lengths.min() < lengths.max():
        leaders = leaders.assign(**{_TRAINED: lengths})
        names = [*names, _TRAINED]
    heights = []
    for place, name in enumerate([*names, goal.metric]):
        # Each axis is a thin plot of its own, which scales and labels it.
        own = axes.inset_axes((place / len(names), 0, 0.001, 1), facecolor="none")
        own.xaxis.set_visible(False)
        own.spines[:].set_color(_GREY)
        own.tick_params(which="both", color=_GREY, labelcolor=_INK, labelsize=8)
        own.set_title(_text(name.removeprefix("config/")), fontsize=10, color=_INK)
        values = _place_on(own.yaxis, leaders[name])
        own.update_datalim([(0, value) for value in values if np.isfinite(value)])
        own.autoscale_view()
        if name == goal.metric:
            own.yaxis.tick_right()
            _scale_scores(own, values, goal)
        scale = own.yaxis.get_transform()
        low, high = scale.transform(np.array(own.get_ylim()))
        heights.append((scale.transform(values) - low) / (high - low))
    lines = np.clip(np.column_stack(heights), 0, 1)
    others = [np.column_stack([np.arange(len(line)), line]) for line in lines[::-1]]
    shades = _shades(lengths[::-1], lengths.max()) * (1, 1, 1, _opacity(len(lines)))
    axes.add_collection(LineCollection(others, colors=shades, linewidths=0.9))
    for place, (line, colour) in enumerate(zip(lines, _LEADERS, strict=False)):
        axes.plot(line, color=colour, linewidth=1.4 if place else 2.2, zorder=4 - place / 10)
    axes.set(xlim=(0, len(names)), ylim=(0, 1))
    axes.set_axis_off()
    return figure


def pareto_front(results: ResultTable, goals: list[Goal]) -> Figure:
    rows = pareto.scored(results, goals)
    front = pareto.front(results, goals)
    first, *others = (goal.metric for goal in goals)
    figure, panels = _panels(len(others), height=3.6, share_y=True)
    for axes, name in zip(panels, others, strict=False):
        axes.scatter(rows[name], rows[first], s=12, color=_GREY, linewidths=0, label="all results")
        # Among three or more metrics, neighbours on one panel are no steps of the front.
        style: Any = {"drawstyle": "steps-pre", "linestyle": "-" if len(others) == 1 else ""}
        axes.plot(
            front[name], front[first], marker="o", color=_LEADERS[0], label="Pareto front", **style
        )
        axes.set_xlabel(_text(name.removeprefix("config/")))
    panels[0].set_ylabel(_text(first.removeprefix("config/")))
    _scale_scores(panels[0], rows[first].to_numpy(float), goals[0])
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper right", ncols=2, frameon=False)
    return figure


def importances(shares: "pd.Series[float]") -> Figure:
    shares = shares.head(_MOST_PANELS)
    labels = [f"{share:.0%}" for share in shares]
    return _bars([_text(str(name)) for name in shares.index], list(shares), labels, best=0)


def time_spent(seconds: Mapping[str, float]) -> Figure:
    total = sum(seconds.values()) or 1.0
    labels = [f"{duration(value)} ({value / total:.0%})" for value in seconds.values()]
    return _bars(
        list(seconds), list(seconds.values()), labels, best=list(seconds).index("training")
    )


def workers(use: pd.DataFrame) -> Figure:
    figure, (axes,) = _panels(1, height=2.4)
    width = use.index[1] if len(use) > 1 else 1
    edges = np.arange(len(use) + 1) * width
    unit, seconds = ("seconds", 1) if edges[-1] < 300 else ("minutes", 60)
    axes.stairs(use["workers"], edges / seconds, fill=True, color=_LEADERS[0], label="workers")
    axes.stairs(use["trials"], edges / seconds, color=_LEADERS[1], linewidth=1.6, label="trials")
    axes.set(xlabel=unit, ylabel="busy")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _bars(names: list[str], values: list[float], labels: list[str], best: int) -> Figure:
    figure, (axes,) = _panels(1, height=0.4 + 0.3 * len(names))
    colours = [_LEADERS[0] if place == best else _GREY for place in range(len(names))]
    bars = axes.barh(range(len(names)), values, tick_label=names, color=colours, height=0.65)
    axes.bar_label(bars, labels, padding=5, fontsize=9, color=_INK)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(visible=False)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    return figure


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _text(text: str) -> str:
    """The user's text, which matplotlib must not read as a formula."""
    return (text if len(text) <= 40 else text[:39] + "…").replace("$", r"\$")


def _columns(count: int) -> int:
    return 2 if count == 4 else min(max(count, 1), 3)


def _panels(count: int, height: float, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    columns = _columns(count)
    rows = max(1, math.ceil(count / columns))
    figure = Figure(figsize=(_WIDTH, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(_GREY)
        axes.tick_params(which="both", color=_GREY, labelcolor=_INK, labelsize=9)
        axes.grid(color="#eceff3")
        axes.set_axisbelow(True)
    for axes in panels[count:]:
        axes.set_axis_off()
    if not count:
        figure.text(0.5, 0.5, "No hyperparameter varies.", ha="center", color=_INK)
    return figure, panels


def _thinned(trials: list[str]) -> list[str]:
    """The first few, and an even sample of the rest."""
    stride = math.ceil(len(trials) / _MOST_CURVES)
    return trials[: len(_LEADERS)] + trials[len(_LEADERS) :: stride]


def _lengths(results: ResultTable, leaders: pd.DataFrame) -> np.ndarray:
    """How many iterations each of these trials has trained."""
    last = results.rows.groupby("trial_id")["training_iteration"].max()
    return last[leaders["trial_id"]].to_numpy(float)


def _dot_areas(lengths: np.ndarray, longest: float) -> np.ndarray:
    return 4 + 44 * np.sqrt(lengths / longest)  # type: ignore[no-any-return]


def _shades(lengths: np.ndarray, longest: float) -> np.ndarray:
    """From pale for a trial of one iteration, to dark for the longest."""
    shares = np.sqrt(lengths / longest)[:, None]
    return (1 - shares) * to_rgba(_GREY, 0.5) + shares * to_rgba(_INK, 0.8)  # type: ignore[no-any-return]


def _opacity(count: int) -> float:
    return min(0.9, max(0.25, 6 / math.sqrt(count)))


def _curves(
    results: ResultTable, trials: list[str], values: np.ndarray
) -> dict[str, list[np.ndarray]]:
    """Each trial's points, in pieces that break where it took over other weights."""
    rows_of = results.rows.groupby("trial_id").indices
    steps = results.rows["training_iteration"].to_numpy(float)
    jumps = np.array(results.jumps)
    curves = {}
    for trial in trials:
        rows = np.asarray(rows_of[trial])
        points = np.column_stack([steps[rows], values[rows]])
        pieces = np.split(points, np.flatnonzero(np.isin(rows, jumps)))
        finite = [piece[np.isfinite(piece[:, 1])] for piece in pieces]
        curves[trial] = [piece for piece in finite if len(piece)]
    return curves


def _count_iterations(axes: Axes) -> None:
    axes.set_xlabel("iteration")
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _use_log_scale(axis: XAxis | YAxis, values: np.ndarray) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    decades = math.log10(values.max() / values.min())
    ticks = (1.0, 2.0, 5.0) if decades < 2 else (1.0,)
    axis.set_major_locator(ticker.LogLocator(10, ticks, numticks=7))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _scale_scores(axes: Axes, scores: np.ndarray, goal: Goal) -> None:
    scores = scores[np.isfinite(scores)]
    if goal.mode == "min" and scores.min() > 0 and scores.max() > 8 * scores.min():
        # One trial on its way to diverging must not flatten all the others.
        top = min(scores.max(), 30 * np.quantile(scores, 0.9))
        _use_log_scale(axes.yaxis, np.array([scores.min(), top]))
        axes.set_ylim(scores.min() / 1.2, top * 1.2)


def _place_on(axis: XAxis | YAxis, values: pd.Series) -> np.ndarray:
    """Sets up the axis for a hyperparameter, and returns where each value goes."""
    is_numeric = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
    # A few values and None are a choice, in which None must get its place.
    if is_numeric and not (values.hasnans and values.nunique() < _MOST_CATEGORIES):
        places = values.to_numpy(float)
        known = np.unique(places[np.isfinite(places)])
        # Values that crowd at the low end were most likely drawn on a log scale.
        skewed = len(known) > 2 and np.median(known) < known[0] + 0.35 * np.ptp(known)
        is_rate = re.search(r"(?<![a-z])(lr|learning.rate|decay|eps)", str(values.name).lower())
        if (skewed or is_rate) and known[0] > 0 and known[-1] >= 8 * known[0]:
            _use_log_scale(axis, known)
        if len(known) <= 5 and all(float(f"{value:.3g}") == value for value in known):
            axis.set_ticks(known, [f"{value:g}" for value in known])
        return places
    codes, names = pd.factorize(
        values.map(lambda value: "None" if value is None or value != value else str(value)),
        sort=True,
    )
    stride = math.ceil(len(names) / _MOST_CATEGORIES)
    is_crowded = axis.axis_name == "x" and sum(map(len, names)) > 28
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
    labels = [_text(name[:24]) for name in names[::stride]]
    axis.set_ticks(range(0, len(names), stride), labels, **slanted)
    axis.axes.set(**{f"{axis.axis_name}lim": (-0.5, len(names) - 0.5)})
    return codes.astype(float)
