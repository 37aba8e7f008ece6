"""Checks of a single setting. Each takes its name and value, and returns the plain value."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any

from tune_sgd.errors import SettingsError
from tune_sgd.utils.configs import as_mapping, given_config, is_library_list

Check = Callable[[str, Any], Any]

_LOADER_KEYWORDS = frozenset(
    "shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last timeout "  # noqa: SIM905
    "worker_init_fn multiprocessing_context generator prefetch_factor persistent_workers".split()
)


def plain_scalar(value: Any) -> Any:
    """A NumPy scalar as the Python value that it stands for. Anything else is returned as it is."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def refuse(name: str, value: Any, fix: str) -> SettingsError:
    shown = reprlib.Repr()
    shown.maxother = 80
    shown.maxstring = 80
    return SettingsError(f"{name}={shown.repr(value)} cannot be used. {fix}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set) or is_library_list(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    value = plain_scalar(value)
    if not _is_number(value) or value != int(value) or not least <= value < 2**63:
        raise refuse(name, value, f"Give a whole number, {least} or more.")
    return int(value)


def optional(check: Check, name: str, value: Any) -> Any:
    return None if value is None else check(name, plain_scalar(value))


def count_from_zero(name: str, value: Any) -> int:
    return check_count(name, value, least=0)


def positive(name: str, value: Any) -> float:
    if not _is_number(value) or value <= 0:
        raise refuse(name, value, "Give a finite number above 0.")
    return float(value)


def amount(name: str, value: Any) -> float:
    if not _is_number(value) or value < 0 or (value > 1 and value != int(value)):
        raise refuse(name, value, "Ray takes a whole number, or a fraction between 0 and 1.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, value, "Give True or False.")
    return value


def one_of(*choices: str, **aliases: str) -> Check:
    """A check for one of `choices`. Each keyword is another name for one of them."""

    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in (*choices, *aliases):
            raise refuse(name, value, f"Choose one of {', '.join(map(repr, choices))}.")
        return aliases.get(value, value)

    return check


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with this many positional arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def function_of(*parameters: str) -> Check:
    """A check for a function that can be called with these positional parameters."""

    def check(name: str, value: Any) -> Any:
        usage = f"{name}({', '.join(parameters)})"
        if not isinstance(value, type) and hasattr(value, "state_dict"):
            raise refuse(name, value, f"Give a function {usage} that builds it, not the object.")
        if isinstance(value, str) and value.startswith("<"):
            # A PBT policy file, like params.json, stores a function as its repr.
            raise refuse(name, value, "A function was stored as text: bind it with as_trainable.")
        if parameters == ("config",):
            value = given_config(value)
        if not callable(value) or not accepts(value, len(parameters)):
            raise refuse(name, value, f"Give a function that can be called as {usage}.")
        return value

    return check


def check_dict(name: str, value: Any) -> dict[Any, Any]:
    fields = as_mapping(value)
    if fields is None:
        raise refuse(name, value, "Give a dict.")
    return {key: plain_scalar(item) for key, item in fields.items()}


def loader_options(name: str, value: Any) -> dict[str, Any]:
    options = check_dict(name, value)
    if "batch_size" in options:
        raise refuse(name, value, "Set the global batch with the batch_size setting instead.")
    if unknown := options.keys() - _LOADER_KEYWORDS:
        raise refuse(name, value, f"Remove {unknown}: it takes {sorted(_LOADER_KEYWORDS)}.")
    return options


def names(name: str, value: Any) -> tuple[str, ...]:
    if not _is_list(value) or not all(isinstance(key, str) for key in value):
        raise refuse(name, value, "Give a tuple of hyperparameter names, such as ('crop',) or ().")
    return tuple(sorted(value))


def classes(name: str, value: Any) -> tuple[type | str, ...]:
    kinds = tuple(value) if _is_list(value) else (value,)
    if not all(isinstance(kind, type | str) for kind in kinds):
        raise refuse(name, value, "Give module classes or their names, such as ['GPT2Block'].")
    return kinds


def resources(name: str, value: Any) -> dict[str, float]:
    amounts = check_dict(name, value)
    if any(not isinstance(k, str) or k in ("cpu", "gpu", "num_cpus", "num_gpus") for k in amounts):
        raise refuse(name, value, "Use Ray's names, as in {'CPU': 4, 'GPU': 0.5}.")
    return {key: amount(f"{name}[{key!r}]", each) for key, each in amounts.items()}


def check_virtual_workers(virtual: int | None, real: int, name: str = "num_workers") -> None:
    if virtual is not None and real > virtual:
        raise SettingsError(
            f"{name}={real} is above virtual_workers={virtual}, so a replica would have no rank to "
            f"run. Lower {name}, or raise virtual_workers."
        )
