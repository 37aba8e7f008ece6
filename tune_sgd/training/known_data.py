"""`KnownData`: the fingerprints of a trial's data, which a restore compares with its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from tune_sgd.data.fingerprints import SEED_THE_SPLIT, Fingerprint, difference, fingerprint_of
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.source import Source
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import CheckpointError
from tune_sgd.settings.spec import TrialInfo

#: A source's role, with its rank and the number of ranks if it is that rank's own.
_Place = tuple[Any, ...]


class KnownData:
    """Knows nothing until `note`."""

    def __init__(self) -> None:
        self._sources: list[tuple[_Place, Source]] = []
        self._built: list[tuple[_Place, Fingerprint]] = []
        self._is_compared = False

    def note(self, loaders: Iterable[ShardedLoader], comm: Communicator, trial: TrialInfo) -> None:
        """Outside a trial nothing is compared, since a restore may be meant to go on elsewhere."""
        self._is_compared = not trial.accepts_other_data
        for loader in loaders if trial.id else ():
            place = (loader.source.role, *((comm.rank, comm.size) if loader.per_rank else ()))
            self._sources.append((place, loader.source))
            self._built.append((place, loader.fingerprint))

    def state_dict(self) -> list[tuple[_Place, Fingerprint]]:
        return self._built

    def as_it_is_now(self) -> list[tuple[_Place, Fingerprint]]:
        return [(place, fingerprint_of(source)) for place, source in self._sources]

    def check(self, saved: Sequence[tuple[_Place, Fingerprint]], same_config: bool) -> None:
        """Another config may make other data, but must not validate on other samples."""
        for place, own in self._built if self._is_compared else ():
            if not same_config and place[0] == "training":
                continue
            names = [difference(own, other, not same_config) for at, other in saved if at == place]
            if names and all(names):
                raise CheckpointError(
                    f"the {place[0]} data has changed since it was saved, in `{names[0]}`. "
                    f"{SEED_THE_SPLIT} If you changed the data yourself, start a new sweep, or "
                    "pass force_resume=True to sweep"
                )
