"""One random draw from a space, at each point of its grid."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.tune.search.sample import Function
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars


@dataclass
class _Later:
    function: Function


def variants(space: Mapping[str, Any], seed: int) -> Iterator[dict[str, Any]]:
    """As under `tune.run`, a `tune.sample_from` comes last, and is given the rest of the config."""
    # Only now, since it imports torch.
    from tune_sgd.utils.seeding import isolated_rng

    hidden = _replaced(dict(space), Function, _Later)
    has_functions = any(isinstance(each, Function) for _, each in parse_spec_vars(dict(space))[1])
    rng = np.random.default_rng(seed)
    for _, config in generate_variants(hidden, True, rng):
        if has_functions:
            # They may draw from the global generators.
            with isolated_rng(seed):
                shown = _replaced(config, _Later, lambda later: later.function)
                config = next(generate_variants(shown))[1]
        yield config


def _replaced(node: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(node) is dict:
        return {key: _replaced(value, kind, change) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_replaced(value, kind, change) for value in node)
    return change(node) if isinstance(node, kind) else node
