"""`load_space`: the parameters of a Weights & Biases sweep file, as a space for Tune."""

import functools
import math
import os
import statistics
from collections.abc import Mapping
from typing import Any

from ray import tune

from tune_sgd.errors import SettingsError
from tune_sgd.search.distributions import ByQuantile, weighted
from tune_sgd.sweeps import sweep_file
from tune_sgd.sweeps.sweep_file import number, section

_RANGE = ("min", "max")
#: Each distribution with its keys. One whose name begins with "q_" also takes `q`.
_KEYS = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    **dict.fromkeys(["int_uniform", "uniform", "q_uniform"], _RANGE),
    **dict.fromkeys(["log_uniform", "q_log_uniform", "inv_log_uniform"], _RANGE),
    **dict.fromkeys(
        ["log_uniform_values", "q_log_uniform_values", "inv_log_uniform_values"], _RANGE
    ),
    **dict.fromkeys(["normal", "q_normal", "log_normal", "q_log_normal"], ("mu", "sigma")),
    **dict.fromkeys(["beta", "q_beta"], ("a", "b")),
}
_DEFAULTS = {"mu": 0.0, "sigma": 1.0, "a": 1.0, "b": 1.0, "q": 1}
_LARGEST_GRID = 100_000
#: The quantiles 0 and 1 of a normal distribution are infinite.
_TAIL = 1e-9


def load_space(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a Weights & Biases sweep file, as Tune's distributions.

    Args:
        source: The file, its content as a dict, or only its `parameters`. Under `method: grid`,
            each list of values becomes a grid.

    Example:
        >>> import tune_sgd
        >>> space = tune_sgd.load_space({"layers": {"min": 1, "max": 4}, "epochs": {"value": 9}})
        >>> space["layers"].sample() in (1, 2, 3, 4), space["epochs"]
        (True, 9)
    """
    sweep = source if isinstance(source, Mapping) else sweep_file.read(source)
    is_whole = "parameters" in sweep or not isinstance(source, Mapping)
    parameters = sweep.get("parameters") if is_whole else sweep
    return _group(parameters, "parameters", is_grid=is_whole and sweep.get("method") == "grid")


def _group(parameters: Any, name: str, is_grid: bool) -> dict[str, Any]:
    given = section(parameters, name)
    return {str(key): _parameter(given[key], f"{name}.{key}", is_grid) for key in given}


def _parameter(given: Any, name: str, is_grid: bool) -> Any:
    if not isinstance(given, Mapping):
        key = "values" if isinstance(given, list) else "value"
        raise SettingsError(f"{name} is {given!r}. Write it as {{{key}: {given!r}}}.")
    if "parameters" in given:
        return _group(section(given, name, ["parameters"])["parameters"], name, is_grid)
    kind = _kind_of(given, name)
    keys = (*_KEYS[kind], *["q"] * kind.startswith("q_"))
    section(given, name, ["distribution", *keys])
    if kind == "constant":
        if "value" not in given:
            raise SettingsError(f"{name}.value is missing.")
        # Tune would take a dict for a group of parameters.
        return tune.choice([given["value"]]) if isinstance(given["value"], dict) else given["value"]
    if kind.startswith("categorical"):
        return _choice(given, name, is_grid, "probabilities" in keys)
    numbers = {key: number(given, key, name, _DEFAULTS.get(key)) for key in keys}
    _check_numbers(kind, numbers, name)
    return _grid(kind, numbers, name) if is_grid else _distribution(kind, numbers)


def _kind_of(given: Mapping[str, Any], name: str) -> str:
    if (kind := given.get("distribution")) is not None:
        section({str(kind): None}, f"{name}.distribution", _KEYS)
        return (
            "categorical_w_probabilities"
            if kind == "categorical" and "probabilities" in given
            else str(kind)
        )
    if "value" in given:
        return "constant"
    if "values" in given:
        return "categorical_w_probabilities" if "probabilities" in given else "categorical"
    section(given, name, ["value", "values", *_RANGE, "distribution", "parameters"])
    is_integer = all(isinstance(number(given, end, name), int) for end in _RANGE)
    return "int_uniform" if is_integer else "uniform"


def _choice(given: Mapping[str, Any], name: str, is_grid: bool, is_weighted: bool) -> Any:
    values = given.get("values")
    if not isinstance(values, list | tuple) or not values:
        raise SettingsError(f"{name}.values is {values!r}. Give a list, such as [32, 64].")
    if not is_weighted:
        return (tune.grid_search if is_grid else tune.choice)(list(values))
    weights = given.get("probabilities")
    if not isinstance(weights, list | tuple) or len(weights) != len(values):
        raise SettingsError(f"{name}.probabilities is {weights!r}. Give one for each value.")
    weights = [number({"probabilities": each}, "probabilities", name) for each in weights]
    if min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=1e-3):
        raise SettingsError(f"{name}.probabilities is {weights}. They must add up to 1.")
    return tune.grid_search(list(values)) if is_grid else weighted(values, weights)


def _check_numbers(kind: str, numbers: Mapping[str, float], name: str) -> None:
    for key in ("sigma", "a", "b", "q", *["min"] * kind.endswith("_values")):
        if numbers.get(key, 1) <= 0:
            raise SettingsError(f"{name}.{key} is {numbers[key]}. For {kind} it must be above 0.")
    if numbers.get("min", 0) > numbers.get("max", 0):
        raise SettingsError(f"{name}.min is above its max. Swap them.")
    if kind == "int_uniform" and any(numbers[end] % 1 for end in _RANGE):
        raise SettingsError(f"{name} is int_uniform, so its min and max must be integers.")
    if kind.endswith("log_uniform") and max(map(abs, numbers.values())) > 700:
        raise SettingsError(f"{name}: {kind} takes logarithms as its bounds. Use {kind}_values.")


def _grid(kind: str, numbers: Mapping[str, Any], name: str) -> Any:
    if kind not in ("int_uniform", "q_uniform"):
        raise SettingsError(f"{name} is {kind}, of which there is no grid. Give its values.")
    step = numbers.get("q", 1)
    count = math.floor((numbers["max"] - numbers["min"]) / step + 1e-9) + 1
    if count > _LARGEST_GRID:
        raise SettingsError(
            f"{name} has {count:,} values, too many for a grid. Use method: random."
        )
    first = int(numbers["min"]) if kind == "int_uniform" else numbers["min"]
    return tune.grid_search([_tidy(first + number * step) for number in range(count)])


def _distribution(kind: str, numbers: Mapping[str, Any]) -> Any:
    if kind == "int_uniform":
        return tune.randint(int(numbers["min"]), int(numbers["max"]) + 1)
    if kind.startswith("q_") or "min" not in numbers:
        return _by_quantile(kind, numbers)
    low, high = _bounds(kind, numbers)
    return (
        low if low == high else (tune.uniform if kind == "uniform" else tune.loguniform)(low, high)
    )


def _bounds(kind: str, numbers: Mapping[str, Any]) -> tuple[float, float]:
    """The least and the largest value."""
    if kind == "inv_log_uniform":
        return math.exp(-numbers["max"]), math.exp(-numbers["min"])
    if kind.endswith("log_uniform"):
        return math.exp(numbers["min"]), math.exp(numbers["max"])
    return float(numbers["min"]), float(numbers["max"])


def _by_quantile(kind: str, numbers: Mapping[str, Any]) -> ByQuantile:
    description = f"{kind}({', '.join(f'{key}={value:.12g}' for key, value in numbers.items())})"
    return ByQuantile(description, functools.partial(_quantile, kind, dict(numbers)))


def _quantile(kind: str, numbers: Mapping[str, Any], fraction: float) -> float:
    if kind.endswith("beta"):
        from scipy.special import betaincinv

        value = float(betaincinv(numbers["a"], numbers["b"], fraction))
    elif kind.endswith("normal"):
        normal = statistics.NormalDist(numbers["mu"], numbers["sigma"])
        value = normal.inv_cdf(min(max(fraction, _TAIL), 1 - _TAIL))
        value = math.exp(min(value, 700)) if "log" in kind else value
    else:
        low, high = _bounds(kind, numbers)
        value = low * (high / low) ** fraction if "log" in kind else low + (high - low) * fraction
    # An integer `q` gives integers.
    return _tidy(round(value / numbers["q"]) * numbers["q"]) if "q" in numbers else value


def _tidy(value: float) -> float:
    """0.3 in place of 3 * 0.1."""
    return value if isinstance(value, int) else float(f"{value:.12g}")
