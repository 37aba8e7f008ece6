"""What makes a second call the same sweep, and the differences if it is not."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ray.tune.search.sample import Categorical, Domain, Function

from tune_sgd.errors import SettingsError
from tune_sgd.search.distributions import ByQuantile
from tune_sgd.search.edges import edges_of
from tune_sgd.storage import history
from tune_sgd.storage.ledger import Ledger
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.trial.checksums import checksum, differ
from tune_sgd.utils.read_files import RECORD_FILE, checksum_of

#: Finds the checksums in the text of a value of the space.
_SAMPLER = re.compile(r"(?<=sample_from\(function )([^)]+)")
#: The text of a value that is searched. A constant's is JSON, with any words in quotes.
_RANGE = re.compile(r'[^"]*\w\(')


def about(plan: Plan) -> dict[str, Any]:
    """What the ledger keeps of a call, to compare the next one with."""
    trainable = plan.trainable
    arguments = {"metric": plan.metric, "mode": plan.mode, "seed": plan.seed}
    arguments["search"] = "random" if plan.search is None else type(plan.search).__name__
    if plan.is_adaptive:
        arguments["search"] = "adaptive"
    values = dict(_flat(plan.space))
    options = {f"space[{key!r}]": _options(value) for key, value in values.items()}
    code = {key: checksum(each) for key, each in options.items() if _has_objects(each)}
    return {
        "arguments": arguments,
        "space": {key: _described(value) for key, value in values.items()},
        "edges": {key: edges for key, value in values.items() if (edges := edges_of(value))},
        "trainable": {"kind": trainable._settings_class.__name__, **trainable._checksums, **code},
    }


def check_same(old: Mapping[str, Any], new: Mapping[str, Any], force: bool, path: Path) -> None:
    """Other ranges or choices for the same keys make no other sweep."""
    moved = changed_keys(old, new)
    differences = [
        f"{key} was {old[part].get(key, 'absent')}, and is now {new[part].get(key, 'absent')}"
        for part in ("arguments", "space")
        for key in {**old[part], **new[part]}
        if _texts_differ(str(old[part].get(key)), str(new[part].get(key)))
        and (part != "space" or key not in moved)
    ]
    if differences:
        raise SettingsError(
            f"{path} holds another sweep: {'; '.join(differences)}. Nothing was changed. Give a "
            "new path, or call it as before."
        )
    other_options = {f"space[{key!r}]" for key in moved}
    changed = sorted(_changed_parts(old["trainable"], new["trainable"]) - other_options)
    if changed and not force:
        raise SettingsError(
            f"The trainable is not the one that began the sweep in {path}: {', '.join(changed)} "
            "changed. If the earlier results still compare, as after a mended bug or moved data, "
            "pass force_resume=True. Otherwise give a new path. Data or weights that the script "
            "draws at random change with each run, unless it seeds them."
        )


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """The keys that are searched otherwise. One that is a constant both times is none of them."""
    shared = old["space"].keys() & new["space"].keys()
    texts = {key: (old["space"][key], new["space"][key]) for key in shared}
    return {
        key
        for key, pair in texts.items()
        if pair[0] != pair[1]
        and any(map(_RANGE.match, pair))
        and not any(text.startswith("sample_from") for text in pair)
        and _texts_differ(*pair)
    }


def check_files(ledger: Ledger, force: bool, path: Path) -> dict[str, Any]:
    """Raises if a file that the trials read has changed. Returns what to add to `about`."""
    known: dict[str, str] = {}
    for trial in ledger.trials.values():
        with contextlib.suppress(OSError, ValueError):  # Its checkpoints may be gone.
            known |= json.loads((path / trial.id / str(trial.checkpoint) / RECORD_FILE).read_text())
    known |= ledger.about.get("files", {})
    inputs = [name for name in known if not Path(name).is_relative_to(path)]
    # A file that is not here has been moved, or is on another machine.
    now = {name: checksum_of(name) or known[name] for name in inputs}
    changed = [name for name in inputs if now[name] != known[name]]
    if changed and not force:
        raise SettingsError(
            f"The data is not what the sweep in {path} began with: {', '.join(changed[:3])} "
            "changed. If the earlier results still compare, pass force_resume=True. Otherwise "
            "give a new path."
        )
    return {"files": now} if now else {}


def is_random(space: Any) -> bool:
    parts = space.values() if isinstance(space, Mapping) else space
    is_group = isinstance(space, Mapping | list | tuple)
    return isinstance(space, Domain) or (is_group and any(map(is_random, parts)))


def _texts_differ(old: str, new: str) -> bool:
    if _SAMPLER.sub("", old) != _SAMPLER.sub("", new):
        return True
    return any(map(differ, _SAMPLER.findall(old), _SAMPLER.findall(new)))


def _changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    # The spaces are the same, but release 0.1.0 summed fewer of their values.
    unpaired = {key for key in old.keys() ^ new.keys() if not key.startswith("space[")}
    paired = {key for key in old.keys() & new.keys() if differ(old[key], new[key])}
    return unpaired | paired


def _options(value: Any) -> Any:
    """The values that a choice or a grid offers, or a constant. None for a distribution."""
    if isinstance(value, Categorical):
        value = list(value.categories)
    elif isinstance(value, Mapping):
        value = list(value.get("grid_search", ()))
    return None if is_random(value) else value


def _has_objects(value: Any) -> bool:
    """Whether the value's text leaves out code or data."""
    return history.holds(history.decode(history.encode(value)), history.ObjectName)


def _flat(space: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, Mapping) and value and "grid_search" not in value:
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _described(value: Any) -> str:
    """A value of the space, much as the user typed it, and the same in every process."""
    if isinstance(value, Categorical):
        return f"choice({_described(list(value.categories))})"
    if isinstance(value, Function):
        return f"sample_from(function {checksum(value.func)})"
    if isinstance(value, ByQuantile):
        return value.description
    if isinstance(value, Domain):
        sampler: Any = value.get_sampler()
        inner = getattr(sampler, "sampler", sampler)
        numbers = [v for each in (value, sampler, inner) for v in vars(each).values()]
        shown = [
            f"{n:.12g}" for n in dict.fromkeys(n for n in numbers if isinstance(n, int | float))
        ]
        kind = type(inner).__name__.strip("_").lower()
        return f"{kind} {type(value).__name__.lower()}({', '.join(shown)})"
    if isinstance(value, Mapping):
        if "grid_search" in value:
            return f"grid_search({_described(list(value['grid_search']))})"
        return f"{{{', '.join(sorted(f'{k!r}: {_described(v)}' for k, v in value.items()))}}}"
    if isinstance(value, list | tuple | set):
        items = [_described(item) for item in value]
        return f"[{', '.join(sorted(items) if isinstance(value, set) else items)}]"
    plain = history.decode(history.encode(value))
    return json.dumps(plain.tolist() if hasattr(plain, "tolist") else plain, ensure_ascii=False)
