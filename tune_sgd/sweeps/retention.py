"""Deleting the checkpoints that nothing will ask for."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from tune_sgd.ledger import Event
from tune_sgd.metrics import score_of
from tune_sgd.sweeps.store import Store


class Retention:
    """Keeps the sweep's `keep` best, and the last of each trial that could go on."""

    def __init__(self, store: Store, keep: int | None) -> None:
        self._store, self._keep = store, keep
        arguments = store.ledger.about["arguments"]
        self._metric, self._sign = arguments["metric"], 1 if arguments["mode"] == "min" else -1
        #: The score of each checkpoint that is there, by trial and name. Lower is better.
        self._scores: dict[tuple[str, str], float | None] = {}
        for event in store.ledger.events:
            if (
                event["event"] == "saved"
                and (store.path / event["id"] / event["checkpoint"]).is_dir()
            ):
                self.add(event)

    @property
    def best(self) -> float | None:
        """The best value of the metric so far."""
        scores = [score for score in self._scores.values() if score is not None]
        return self._sign * min(scores) if scores else None

    def add(self, saved: Event) -> None:
        score = score_of(saved["result"], self._metric) if saved["is_new"] else None
        self._scores[saved["id"], saved["checkpoint"]] = score and self._sign * score

    def prune(self, needed: Iterable[str] = ()) -> None:
        """`needed` are the paths of further ones to keep."""
        if self._keep is None:
            return
        # Ties go to the earlier trial and iteration, as in `best_checkpoint`.
        ranked = sorted((score, key) for key, score in self._scores.items() if score is not None)
        kept = {key for _, key in ranked[: self._keep]} | {Path(p).parts[-2:] for p in needed}
        for trial_id, name in self._scores.keys() - kept:
            trial = self._store.ledger.trials[trial_id]
            if name != trial.checkpoint or trial.end in ("stopped", "done"):
                shutil.rmtree(self._store.path / trial_id / name, ignore_errors=True)
                del self._scores[trial_id, name]
