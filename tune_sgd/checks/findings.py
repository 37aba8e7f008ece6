"""What the check has found."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from tune_sgd.errors import RefusedError

Comparison = Literal["workers", "pause", "keys", "files"]


class Finding(NamedTuple):
    """The outcome of one comparison."""

    comparison: Comparison
    outcome: Literal["same", "differs", "skipped"]
    #: What was compared, what differs and its fix, or why it was skipped.
    detail: str
    #: Whether it was skipped although the trainable needs it.
    is_missed: bool = False

    def __str__(self) -> str:
        return f"{self.comparison}: {self.outcome}. {self.detail}"


class Findings:
    """What `check` returns. Printed, it has a line for each comparison."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self._findings = list(findings)

    @property
    def ok(self) -> bool:
        """Whether no comparison differs."""
        return all(finding.outcome != "differs" for finding in self)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._findings)

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


def refuse(findings: Iterable[Finding]) -> None:
    """Raises if any of them differs."""
    if faults := [finding.detail for finding in findings if finding.outcome == "differs"]:
        raise RefusedError(
            "\n".join([*faults, "A short rehearsal found this. The setting check=False skips it."])
        )
