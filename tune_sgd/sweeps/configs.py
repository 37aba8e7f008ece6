"""Where a sweep's next config comes from: random draws and grids, or one of Tune's searchers."""

import base64
import contextlib
import copy
import functools
import itertools
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.experiment import Experiment
from ray.tune.search import BasicVariantGenerator, Searcher
from ray.tune.utils import flatten_dict, merge_dicts

from tune_sgd.errors import SettingsError
from tune_sgd.patches.tune.own_trials import points_to_evaluate
from tune_sgd.pool.launchers.ray_objects import RaySerialized
from tune_sgd.search.space import Config, Space, covers
from tune_sgd.search.variants import variants
from tune_sgd.storage import history
from tune_sgd.storage.ledger import Ledger, TrialRecord
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.changed_space import EarlierDraws, text_of
from tune_sgd.sweeps.identity import is_random
from tune_sgd.utils.configs import overlaid
from tune_sgd.utils.files import replacing
from tune_sgd.utils.metrics import score_of, worst_value
from tune_sgd.utils.seeding import derive_seed

_MOST_DRAWS = 100


class Configs:
    """Random search. Each sample is one draw of the random values, with every point of the grid."""

    searcher: Searcher | None = None
    #: Tune's description of the run. Only a generator of the user's needs it.
    experiment: Experiment

    def __init__(self, plan: Plan, store: Store) -> None:
        self._plan = plan
        self._store = store
        #: Those of the user's searcher, if it has begun without them.
        self._late_points: list[Config] = []

    @functools.cached_property
    def total(self) -> int:
        """How many to draw, in all calls together."""
        return self._less_initial(self._plan.num_samples * self._grid_size)

    def initial(self) -> Iterator[Config]:
        """The configs that the user has given, and with which no trial has begun."""
        for given in (*self._plan.initial, *self._late_points):
            begun = (event for event in self._store.ledger.events if event["event"] == "trial")
            if not any(covers(_unpickled(event["pickled"]), given) for event in begun):
                yield given

    def next(self, trial_id: str) -> Config | None:
        """The next config, or None if it must wait. Raises `StopIteration` if none is left."""
        return next(self._left)

    def completed(self, config: Config) -> Config:
        """`config`, with what it lacks drawn from the space."""
        seed = derive_seed("configs", self._plan.seed, "added", len(self._store.ledger.trials))
        space = Space(self._plan.space)
        rng = np.random.default_rng(seed)
        return space.config_at(space.point_of(config, rng), rng, config)

    def tell_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if self.searcher is not None:
            self.searcher.on_trial_result(trial_id, result)

    def tell_end(self, trial: TrialRecord, result: dict[str, Any] | None) -> None:
        """Most searchers learn nothing from an error, so a lack of memory gets the worst score."""
        if self.searcher is not None:
            has_failed = trial.end == "failed" and not trial.ran_out_of_memory
            result = self._worst_result(trial) if trial.ran_out_of_memory else result
            self.searcher.on_trial_complete(trial.id, result=result, error=has_failed)

    def _worst_result(self, trial: TrialRecord) -> dict[str, Any]:
        worst = worst_value(self._plan.metric, self._plan.mode)
        return {"training_iteration": trial.iteration + 1, self._plan.metric: worst}

    @functools.cached_property
    def _grid_size(self) -> int:
        return len(self._sample(0)) if self.searcher is None else 1

    def _less_initial(self, count: int) -> int:
        """An initial config takes the place of a sample, but of no grid."""
        initial = sum(trial.is_initial for trial in self._store.ledger.trials.values())
        wanted = count - initial * (self._grid_size == 1)
        return min(wanted, (self._plan.max_trials or sys.maxsize) - initial)

    @functools.cached_property
    def _left(self) -> Iterator[Config]:
        """The same seed makes the same sequence, so a later call skips those that have run."""
        return itertools.islice(self._all(), self._store.ledger.drawn, None)

    def _all(self) -> Iterator[Config]:
        return self._samples(0, set())

    def _samples(self, first: int, seen: set[str]) -> Iterator[Config]:
        draws = _MOST_DRAWS if is_random(self._plan.space) else 1
        for sample in range(first, self._plan.num_samples):
            for draw in range(draws):
                configs = self._sample(sample, draw)
                key = text_of(configs[0])
                if key not in seen:
                    break
            else:
                draws = 1  # The space is used up. Repeats differ by their seeds.
            seen.add(key)
            yield from configs

    def _sample(self, *number: int) -> list[Config]:
        seed = derive_seed("configs", self._plan.seed, *number)
        return list(variants(self._plan.space, seed))


class RedrawnConfigs(Configs):
    """Random search after the space has changed, when the seed no longer tells what has run."""

    def __init__(self, plan: Plan, store: Store) -> None:
        super().__init__(plan, store)
        self._late_points = points_to_evaluate(plan.search)
        trials = [e for e in store.ledger.events if e["event"] == "trial" and "added" not in e]
        self._earlier = EarlierDraws(plan.space, [_unpickled(each["pickled"]) for each in trials])

    @functools.cached_property
    def total(self) -> int:
        earlier = self._earlier
        new = max(0, self._plan.num_samples - earlier.samples) * self._grid_size
        return self._less_initial(len(earlier.configs) + len(earlier.missing) + new)

    @functools.cached_property
    def _left(self) -> Iterator[Config]:
        earlier = self._earlier
        yield from earlier.missing
        yield from self._samples(earlier.samples, set(map(text_of, earlier.configs)))


class GeneratedConfigs(Configs):
    """Configs from the user's own `BasicVariantGenerator`, as for its `points_to_evaluate`."""

    def __init__(self, plan: Plan, store: Store) -> None:
        super().__init__(plan, store)
        self._points = points_to_evaluate(plan.search)
        self._late_points = self._points if store.ledger.drawn else []

    @functools.cached_property
    def _left(self) -> Iterator[Config]:
        """Its points come first, and those that came late have run as initial configs."""
        ledger = self._store.ledger
        late = [config_of(trial) for trial in ledger.trials.values() if trial.is_initial]
        count = sum(any(covers(config, point) for config in late) for point in self._points)
        return itertools.islice(self._all(), ledger.drawn + count, None)

    def _all(self) -> Iterator[Config]:
        generator = copy.deepcopy(self._plan.search)
        assert isinstance(generator, BasicVariantGenerator)
        own = copy.copy(self.experiment)
        own.spec = own.spec | {"config": self._plan.space, "num_samples": self._plan.num_samples}
        generator.add_configurations([own])
        while trial := generator.next_trial():
            generator.on_trial_complete(trial.trial_id)
            yield trial.config


class SearchedConfigs(Configs):
    """Configs from a searcher. It is saved after each one, and the ledger has what came since."""

    searcher: Searcher

    def __init__(self, plan: Plan, store: Store, searcher: Searcher) -> None:
        self.searcher = searcher
        super().__init__(plan, store)
        if store.ledger.drawn > store.ledger.drawn_earlier:
            self._restore()
        else:
            self._begin()

    def next(self, trial_id: str) -> Config | None:
        self._tell_others()
        suggested: Any = self.searcher.suggest(trial_id)
        if suggested == Searcher.FINISHED:
            raise StopIteration
        if suggested is None:
            return None
        count = self._store.ledger.drawn
        with replacing(self._store.searcher_file(count + 1)) as partial:
            partial.write_bytes(cloudpickle.dumps(self.searcher))
        # The last file stays, in case a kill comes before the ledger has this trial.
        self._store.searcher_file(count - 1).unlink(missing_ok=True)
        return merge_dicts(self._plan.space, suggested)

    def completed(self, config: Config) -> Config:
        """The searcher may have keys that the space lacks. They are as in the first trial."""
        trials = [trial for trial in self._store.ledger.trials.values() if not trial.is_added]
        first = config_of(trials[0]) if trials else {}
        own = {key: value for key, value in first.items() if key not in self._plan.space}
        return overlaid(own, super().completed(config))  # type: ignore[no-any-return]

    def _tell_others(self) -> None:
        """A searcher learns from trials that it did not draw, if it can take such points."""
        told = vars(self.searcher).setdefault("tune_sgd_told", set())
        for trial in self._store.ledger.trials.values():
            is_other = trial.is_of_earlier_space or trial.is_added
            if not (is_other and trial.end) or trial.inherited or trial.id in told:
                continue
            result = self._worst_result(trial) if trial.ran_out_of_memory else trial.result
            if (score := score_of(result, self._plan.metric)) is not None:
                told.add(trial.id)
                searched = flatten_dict(self._plan.space)
                values = flatten_dict(config_of(trial)).items()
                point = {key: value for key, value in values if is_random(searched.get(key))}
                with contextlib.suppress(NotImplementedError, ValueError):
                    self.searcher.add_evaluated_point(point, score)

    def _begin(self) -> None:
        for file in self._store.path.glob("searcher-*.pkl"):
            if file.stem.removeprefix("searcher-").isdigit() and not self._store.ledger.drawn:
                raise SettingsError(
                    f"sweep would store its searcher as {file}, which is there already. Move that "
                    "file, or give another path."
                )
        space = self._plan.space
        metric = None if self.searcher.metric else self._plan.metric
        mode = None if self.searcher.mode else self._plan.mode
        try:
            is_set = not space or self.searcher.set_search_properties(metric, mode, space)
        except ValueError as error:
            raise SettingsError(
                f"{type(self.searcher).__name__} cannot take this space: {error} Use tune.choice "
                "in place of a grid, or leave out search."
            ) from None
        if not is_set and is_random(space):
            raise SettingsError(
                f"This {type(self.searcher).__name__} already has a space, and was given another. "
                "Make a new one, or leave only constants in the sweep's space."
            )

    def _restore(self) -> None:
        """Loads the saved searcher, and tells it of the events after its last suggestion."""
        drawn = self._store.ledger.drawn
        path = self._store.searcher_file(drawn)
        if not path.exists():
            raise SettingsError(f"{path} is missing, so the search cannot go on. Put it back.")
        wanted = points_to_evaluate(self.searcher)
        vars(self.searcher).update(vars(pickle.loads(path.read_bytes())))
        known = points_to_evaluate(self.searcher)
        self._late_points = [point for point in wanted if not any(covers(k, point) for k in known)]
        replay = Ledger()
        for event in self._store.ledger.events:
            trial = replay.trials.get(event.get("id", ""))
            is_news = trial is not None and trial.informs_searcher and replay.drawn == drawn
            replay.apply(event)
            if trial is None or not is_news:
                continue
            if trial.end is not None:
                self.tell_end(trial, None if trial.end == "failed" else trial.result or None)
            elif event["event"] == "saved":
                self.tell_result(trial.id, trial.result)


def configs_for(plan: Plan, store: Store) -> Configs:
    if isinstance(plan.search, Searcher):
        return SearchedConfigs(plan, store, plan.search)
    if store.ledger.drawn_earlier:
        return RedrawnConfigs(plan, store)
    return Configs(plan, store) if plan.search is None else GeneratedConfigs(plan, store)


def config_fields(config: Config) -> dict[str, Any]:
    """A config as the ledger holds it."""
    pickled = base64.b64encode(RaySerialized.of(dict(config), "the space").payload).decode()
    return {"config": history.encode(config), "pickled": pickled}


def config_of(trial: TrialRecord) -> Config:
    return _unpickled(trial.pickled)


def _unpickled(text: str) -> Config:
    return pickle.loads(base64.b64decode(text))  # type: ignore[no-any-return]
