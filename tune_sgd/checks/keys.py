"""The config's keys: the code must read each one that is searched."""

from collections.abc import Iterable

from tune_sgd.checks.findings import Finding
from tune_sgd.checks.rehearser import Rehearser
from tune_sgd.utils.config_reads import ConfigReads
from tune_sgd.utils.configs import Path

_SEPARATORS = "_./-"


def compare(rehearser: Rehearser, searched: Iterable[Path], mentions: set[str]) -> Finding:
    """`mentions` has the words of code outside the trial, such as a space's own functions."""
    run = rehearser.plain()
    if not rehearser.watches_config:
        return Finding("keys", "skipped", "The code needs its config to be a plain dict.")
    reads = ConfigReads()
    for notes in run.ranks:
        reads.update(notes.reads)
    reads.whole |= {(name,) for name in getattr(rehearser.spec.settings, "data_keys", None) or ()}
    unread = [path for path in searched if not reads.covers(path) and path not in reads.whole]
    if unread:
        words = mentions | rehearser.mentions()
        unread = [path for path in unread if not _may_be_read_later(path, reads, words)]
    if not unread:
        return Finding("keys", "same", "The code reads each searched key.")
    asked = f" The code asks for {_listed(reads.missing)}, which the config lacks."
    return Finding(
        "keys",
        "differs",
        f"Nothing reads the searched {_listed(unread)} from the config, so the trials would not "
        f"differ by it.{asked * bool(reads.missing)} Correct the name, or take it out of the "
        "space. To repeat each config, use a grid of 0, 1, 2...",
    )


def _may_be_read_later(path: Path, reads: ConfigReads, words: set[str]) -> bool:
    """Whether the code names the first key on the way that it has not read, or computes keys."""
    depth = next(depth for depth in range(1, len(path) + 1) if path[:depth] not in reads.found)
    *group, key = path[:depth]
    if not isinstance(key, str) or key in words:
        return True
    # Only a nested group may be read by attribute, or be all that is left to pass by `**`.
    if group and f".{key}" in words:
        return True
    starts = tuple(word for word in words if len(word) > 1 and word[-1] in _SEPARATORS)
    ends = tuple(word for word in words if len(word) > 1 and word[0] == "_")
    if key.startswith(starts) or key.endswith(ends) or key.rstrip("0123456789") in words:
        return True
    # As in `config[config["optimizer"]]`. This package itself reads "lr".
    beside = [each[-1] for each in reads.found if [*each[:-1]] == group and each != ("lr",)]
    return any(name not in words and f".{name}" not in words for name in beside)


def _listed(paths: Iterable[Path]) -> str:
    return ", ".join(sorted(repr("/".join(map(str, path))) for path in paths))
