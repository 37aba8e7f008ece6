"""What the coordinator sends its replicas to start a run."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tune_sgd.settings.groups import PoolSettings
from tune_sgd.utils import rehearsal
from tune_sgd.utils.config_reads import watched
from tune_sgd.utils.configs import overlaid
from tune_sgd.utils.rehearsal import Rehearsal
from tune_sgd.utils.serialization import Serialized

_S_co = TypeVar("_S_co", covariant=True)


@dataclass(frozen=True)
class TrialInfo:
    """What Tune knows of the trial that a run belongs to."""

    id: str = ""
    folder: str = "."
    #: The keys that every result must have, or Tune ends the sweep. Each has its mode, if known.
    metrics: Mapping[str, str | None] = field(default_factory=dict)
    #: Set by `sweep`: whether to note the files that are read, and if it has `force_resume`.
    notes_files: bool = False
    accepts_other_data: bool = False
    #: Two sweeps with the same seed have the same trial ids, but not the same id of their own.
    sweep_id: str = ""

    def run_id(self, rank: int) -> str:
        """For the run that a rank begins in wandb or MLflow. Empty outside a trial of Tune's."""
        is_trial = self.id not in ("", "check", "default")
        return f"{self.id}_{self.sweep_id}_rank{rank}" if is_trial else ""


@dataclass(frozen=True, kw_only=True)
class RunSpec(Generic[_S_co]):
    """The merged settings of one run, with the user's objects pickled."""

    #: The runner's settings, except those that hold the user's objects: see the next three fields.
    settings: _S_co
    #: For each creator, the serialized dict that holds it. Creators given together share one.
    code: Mapping[str, Serialized]
    #: What earlier sources gave for those. It shows through a dict such as `dataloader_config`.
    overridden: Mapping[str, Sequence[Serialized]]
    #: Dicts of hyperparameters. Later ones win, key by key and at any depth.
    configs: tuple[Serialized, ...]
    initialization_hook: Serialized | None
    seed: int
    #: The pool as it was asked for. A reservation or a resize may change it.
    pool: PoolSettings
    trial: TrialInfo = TrialInfo()
    #: The switches of torch that the driver has set, as `ScriptSwitches`.
    switches: Serialized | None = None
    #: Set for a run of the check.
    rehearsal: Rehearsal | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether the run uses FSDP, so that no process may hold its whole state."""
        return getattr(self.settings, "strategy", None) == "fsdp"

    def load_code(self) -> Mapping[str, Any]:
        """New copies of the creators, each unpickled when it is first read."""
        return _LazyCode(self.code, self.overridden)

    def load_config(self) -> dict[str, Any]:
        """A new copy of the one plain dict that creators and operators receive."""
        config = dict(functools.reduce(overlaid, (each.load() for each in self.configs), {}))
        if (batch_size := getattr(self.settings, "batch_size", None)) is not None:
            config["batch_size"] = batch_size
        if self.rehearsal and self.rehearsal.watches_config and rehearsal.running:
            return watched(config, rehearsal.running.reads)  # type: ignore[no-any-return]
        return config


class _LazyCode(Mapping[str, Any]):
    def __init__(
        self, code: Mapping[str, Serialized], overridden: Mapping[str, Sequence[Serialized]]
    ) -> None:
        self._code = code
        self._overridden = overridden
        self._load = functools.cache(lambda serialized: serialized.load())

    def __getitem__(self, name: str) -> Any:
        value = self._load(self._code[name])[name]
        if isinstance(value, Mapping):
            for earlier in reversed(self._overridden.get(name, ())):
                value = overlaid(self._load(earlier)[name], value)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._code)

    def __len__(self) -> int:
        return len(self._code)
