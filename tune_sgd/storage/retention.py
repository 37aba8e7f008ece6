"""Deleting the checkpoints that nothing will ask for."""

import heapq
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from tune_sgd.storage.ledger import Event
from tune_sgd.storage.own_files import has_users_files, remove_checkpoint
from tune_sgd.storage.store import Store
from tune_sgd.utils.metrics import score_of

_USUALLY_KEPT = 3


class Retention:
    """Keeps the sweep's `keep` best checkpoints, and the last of each trial that could go on."""

    def __init__(
        self, store: Store, metric: str, mode: str, keep: int | Literal["auto"] | None
    ) -> None:
        self._store = store
        self._metric = metric
        self._sign = 1 if mode == "min" else -1
        #: The score of each checkpoint that is there, by trial and name. Lower is better.
        self._scores: dict[tuple[str, str], float | None] = {}
        for event in store.ledger.events:
            if "checkpoint" in event and (store.path / event["id"] / event["checkpoint"]).is_dir():
                self.add(event)
        #: None keeps all.
        self.keep = self._earlier_keep() if keep == "auto" else keep

    @property
    def best(self) -> float | None:
        """The best value of the metric so far."""
        scores = [score for score in self._scores.values() if score is not None]
        return self._sign * min(scores) if scores else None

    def add(self, saved: Event) -> None:
        score = score_of(saved["result"], self._metric) if saved["is_new"] else None
        self._scores[saved["id"], saved["checkpoint"]] = score and self._sign * score

    def prune(self, needed: Iterable[str] = ()) -> None:
        """Deletes the surplus checkpoints, except those at the paths `needed`."""
        if self.keep is None:
            return
        for trial_id, name in self._surplus(self.keep) - {Path(p).parts[-2:] for p in needed}:
            # A checkpoint that the user has added to is evidently wanted, and stays whole.
            checkpoint = self._store.path / trial_id / name
            if not has_users_files(checkpoint):
                remove_checkpoint(checkpoint)
            del self._scores[trial_id, name]

    def _surplus(self, keep: int) -> set[tuple[str, str]]:
        # Ties go to the earlier trial and iteration, as in `best_checkpoint`.
        scored = ((score, key) for key, score in self._scores.items() if score is not None)
        best = {key for _, key in heapq.nsmallest(keep, scored)}
        trials = self._store.ledger.trials
        return {
            (trial_id, name)
            for trial_id, name in self._scores.keys() - best
            if name != trials[trial_id].checkpoint or trials[trial_id].end in ("stopped", "done")
        }

    def _earlier_keep(self) -> int | None:
        if self._store.ledger.keep != "auto":
            return self._store.ledger.keep
        # A new sweep, or one whose ledger does not say. Its checkpoints show whether it kept more.
        return None if self._surplus(_USUALLY_KEPT) else _USUALLY_KEPT
