"""Where a sweep's next config comes from: random draws and grids, or one of Tune's searchers."""

import copy
import itertools
import json
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.search import BasicVariantGenerator, Searcher
from ray.tune.search.variant_generator import generate_variants
from ray.tune.utils import merge_dicts

from tune_sgd.errors import SettingsError
from tune_sgd.storage import history
from tune_sgd.sweeps.identity import is_random
from tune_sgd.sweeps.store import Store
from tune_sgd.utils.files import replacing
from tune_sgd.utils.seeding import derive_seed, isolated_rng

Config = dict[str, Any]
_MOST_DRAWS = 100


class Configs:
    """Each sample is one draw of the random values, with every point of the grid."""

    #: Whether a config should wait for results, and so not be made before there is room for it.
    learns = False
    searcher: Any = None

    def __init__(self, space: Config, num_samples: int, seed: int, store: Store) -> None:
        self._space, self._num_samples, self._seed, self._store = space, num_samples, seed, store
        self.total = num_samples * len(self._sample(0))
        self._left: Iterator[Config] = iter(())

    def begin(self, experiment: Any) -> None:
        # The same seed makes the same sequence, so a later call skips those that it has.
        self._left = itertools.islice(self._all(experiment), len(self._store.ledger.trials), None)

    def next(self, trial_id: str) -> Config | None:
        """None if it must wait. Raises `StopIteration` if there is no further config."""
        return next(self._left)

    def _all(self, experiment: Any) -> Iterator[Config]:
        seen, draws = set(), _MOST_DRAWS if is_random(self._space) else 1
        for sample in range(self._num_samples):
            for draw in range(draws):
                configs = self._sample(sample, draw)
                if (key := json.dumps(history.encode(configs[:1]))) not in seen:
                    break
            else:
                draws = 1  # The space is used up. Repeats differ by their seeds.
            seen.add(key)
            yield from configs

    def _sample(self, *number: int) -> list[Config]:
        seed = derive_seed("configs", self._seed, *number)
        # The global generators too, for tune.sample_from.
        with isolated_rng(seed):
            variants = generate_variants({"config": self._space}, True, np.random.default_rng(seed))
            return [spec["config"] for _, spec in variants]


class GeneratedConfigs(Configs):
    """From the user's own `BasicVariantGenerator`, as for its `points_to_evaluate`."""

    def __init__(self, generator: BasicVariantGenerator, *args: Any) -> None:
        super().__init__(*args)
        self._generator = copy.deepcopy(generator)

    def _all(self, experiment: Any) -> Iterator[Config]:
        own = copy.copy(experiment)
        own.spec = experiment.spec | {"config": self._space, "num_samples": self._num_samples}
        self._generator.add_configurations([own])
        while trial := self._generator.next_trial():
            self._generator.on_trial_complete(trial.trial_id)
            yield trial.config


class SearchedConfigs(Configs):
    """The searcher is saved after each suggestion. The ledger has what it has heard since."""

    learns = True

    def __init__(
        self, searcher: Searcher, space: Config, num_samples: int, store: Store, goal: Any
    ) -> None:
        self.searcher, self.total, self._space, self._store = searcher, num_samples, space, store
        if store.ledger.trials:
            self._restore()
            return
        for file in store.path.glob("searcher-*.pkl"):
            if file.stem.removeprefix("searcher-").isdigit():
                raise SettingsError(
                    f"sweep would store its searcher as {file}, which is there already. Move that "
                    "file, or give another path."
                )
        metric, mode = (
            None if own else ours for own, ours in zip(_goal_of(searcher), goal, strict=True)
        )
        try:
            is_set = not space or searcher.set_search_properties(metric, mode, space)
        except ValueError as error:
            raise SettingsError(
                f"{type(searcher).__name__} cannot take this space: {error} Use tune.choice in "
                "place of a grid, or leave out search."
            ) from None
        if not is_set and is_random(space):
            raise SettingsError(
                f"This {type(searcher).__name__} already has a space, and was given another. "
                "Make a new one, or leave only constants in the sweep's space."
            )

    def begin(self, experiment: Any) -> None:
        pass

    def next(self, trial_id: str) -> Config | None:
        suggested: Any = self.searcher.suggest(trial_id)
        if suggested == Searcher.FINISHED:
            raise StopIteration
        if suggested is None:
            return None
        count = len(self._store.ledger.trials)
        with replacing(self._store.searcher_file(count + 1)) as partial:
            partial.write_bytes(cloudpickle.dumps(self.searcher))
        # The last one stays, in case a kill comes before the ledger has this trial.
        self._store.searcher_file(count - 1).unlink(missing_ok=True)
        return merge_dicts(self._space, suggested)

    def _restore(self) -> None:
        events = self._store.ledger.events
        path = self._store.searcher_file(len(self._store.ledger.trials))
        if not path.exists():
            raise SettingsError(f"{path} is missing, so the search cannot go on. Put it back.")
        vars(self.searcher).update(vars(pickle.loads(path.read_bytes())))
        last = max(number for number, event in enumerate(events) if event["event"] == "trial")
        ended = {event["id"] for event in events[:last] if event.get("end")}
        results: dict[str, Mapping[str, Any]] = {}
        for number, event in enumerate(events):
            if event["event"] == "saved":
                results[event["id"]] = event["result"]
            if number <= last or "end" not in event or event["id"] in ended:
                continue
            if event["end"] is not None:
                ended.add(event["id"])
                result: Any = None if event["end"] == "failed" else results.get(event["id"])
                self.searcher.on_trial_complete(event["id"], result, event["end"] == "failed")
            elif event["event"] == "saved":
                self.searcher.on_trial_result(event["id"], event["result"])


def _goal_of(searcher: Searcher) -> tuple[Any, Any]:
    return searcher.metric, searcher.mode
