"""`confirm` and `refit`: training a sweep's best configs again, as a small sweep in its folder."""

import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ray import tune

from tune_sgd.analysis import confirmation, stored_configs
from tune_sgd.analysis.result_table import Goal, ResultTable
from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.sources import NAMESPACE
from tune_sgd.storage import history
from tune_sgd.storage.commands import AddConfig
from tune_sgd.storage.folder import Folder
from tune_sgd.storage.ledger import TrialRecord
from tune_sgd.storage.store import opened
from tune_sgd.sweeps import arguments, execution
from tune_sgd.sweeps.changed_space import text_of
from tune_sgd.sweeps.configs import config_of
from tune_sgd.sweeps.replay import Replay, Schedule
from tune_sgd.sweeps.study import Study
from tune_sgd.trial.checksums import checksum
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.configs import overlaid
from tune_sgd.utils.seeding import derive_seed

#: A refit may have no validation data, and so no score.
_TO_THE_END = Goal("training_iteration", "max")


def confirm(
    results: ResultTable, folder: Path, trainable: object, top: int, seeds: int, progress: bool
) -> pd.DataFrame:
    """The table of `confirmation.compare`, with each config's row in `results` as the index."""
    trainable = arguments.checked_trainable(trainable)
    stored_configs.warn_if_changed(results, trainable._checksums)
    goal = results.goal(None, None)
    candidates = _candidates(results, goal, top)
    trials = results.rows["trial_id"]
    is_candidate = trials.isin(trials.iloc[[*candidates]])
    iterations = int(results.rows["training_iteration"][is_candidate].max())
    fresh = [derive_seed("confirm", number) % 2**31 for number in range(seeds)]
    names = {row: [f"{_name_of(each)}/{s}" for s in fresh] for row, each in candidates.items()}
    # Seed by seed, so that the configs also share the conditions under which they run.
    schedules = {
        names[row][number]: {start: _seeded(each, seed, True) for start, each in schedule.items()}
        for number, seed in enumerate(fresh)
        for row, schedule in candidates.items()
    }
    path = folder / "tune_sgd_confirm" / _folder_name(trainable)
    records = _run(trainable, path, schedules, goal, iterations, {}, progress)
    repeats = ResultTable(Folder(path))
    scores = repeats.rows.iloc[np.sort(repeats.ranked(goal))].pivot_table(
        goal.metric, "trial_id", "training_iteration", "last"
    )
    scores = scores.reindex(
        [each.id for each in records.values()], columns=range(1, iterations + 1)
    )
    curves = [np.array([_curve(scores, records[n]) for n in own]) for own in names.values()]
    table = confirmation.compare(curves, goal.sign)
    if table["std"].eq(0).all():
        warnings.warn(
            "All seeds gave the same scores, so no noise was measured. If your code sets a seed of "
            'its own, take it from config["seed"], and put that key in the space.',
            stacklevel=3,
        )
    table.index = pd.Index([*candidates])[table.index]
    confirmation.store(folder, results, goal, table)
    return table


def refit(results: ResultTable, folder: Path, trainable: object, changes: dict[str, Any]) -> Path:
    trainable = arguments.checked_trainable(trainable)
    if "program" in declarations(trainable._settings_class):
        raise SettingsError("A script saves its own model. To train it again, run best_command().")
    goal = results.goal(None, None)
    row = results.winner(goal)
    confirmed = results.confirmed(goal)
    iterations = int((confirmed[0] if confirmed else results.rows.iloc[row])["training_iteration"])
    schedule = _schedule_of(results, row)
    changes, new_keys = _as_config(changes, schedule[0], trainable)
    seed = changes.get("seed", changes.get(NAMESPACE, {}).get("seed"))
    seed = int(results.rows["seed"].iloc[row]) if seed is None else seed
    schedule = {at: _seeded(overlaid(each, changes), seed, False) for at, each in schedule.items()}
    name = _name_of(schedule)
    path = folder / "tune_sgd_refit" / _folder_name(trainable, name, iterations, checksum(changes))
    # As searched keys, so that the check refuses one that nothing reads.
    space = {key: tune.choice([changes[key]]) for key in new_keys}
    trial = _run(trainable, path, {name: schedule}, _TO_THE_END, iterations, space, False)[name]
    if trial.result.get("diverged"):
        raise TuneSGDError(f"The refit has diverged. Its results are in {path}.")
    return path / trial.id / str(trial.checkpoint)


def _run(
    trainable: type[PoolTrainable],
    path: Path,
    schedules: dict[str, Schedule],
    goal: Goal,
    iterations: int,
    space: dict[str, Any],
    progress: bool,
) -> dict[str, TrialRecord]:
    """Trains what is left to do, failed trials too. Returns the trial of each schedule's name."""
    with opened(path) as store:
        replay = Replay(schedules, lambda trial_id: store.ledger.trials[trial_id])
        plan = arguments.Plan(
            trainable,
            space,
            *goal,
            seed=0,
            num_samples=0,
            max_iterations=iterations,
            scheduler=replay if any(len(each) > 1 for each in schedules.values()) else None,
            keep=1,
            retries_failed=True,
        )
        study = Study(store, plan)
        for name, schedule in schedules.items():
            if name not in store.ledger.commands:
                study.command(AddConfig(schedule[0]), name)
        error = execution.run(study, (), None, 0, progress) if study.has_more else None
        study.close()
    trials = {each.command: each for each in store.ledger.trials.values()}
    records = {name: trials[name] for name in schedules}
    if error is not None and all(each.end == "failed" for each in records.values()):
        raise error
    if any(each.end in (None, "stopped") for each in records.values()):
        raise TuneSGDError(f"The trainings in {path} were stopped. To start anew, delete it.")
    return records


def _candidates(results: ResultTable, goal: Goal, top: int) -> dict[int, Schedule]:
    """By row, the best of the configs that differ in more than their seeds."""
    found: dict[str, tuple[int, Schedule]] = {}
    for row in results.leaders(goal).index:
        schedule = _schedule_of(results, row)
        found.setdefault(_name_of(schedule), (row, schedule))
        if len(found) == top:
            break
    return dict(found.values())


def _schedule_of(results: ResultTable, row: int) -> Schedule:
    """There is more than one config if the weights came by PBT, or from another trial."""
    ledger = results.folder.ledger
    schedule: Schedule = {}
    last = None
    for each in results.ancestry(row).index:
        attempt = results.attempt_of(each)
        if text_of(attempt.config) != last:
            last = text_of(attempt.config)
            whole = config_of(ledger.trials[attempt.trial_id]) if ledger else {}
            config = stored_configs.with_objects(attempt.config, whole)
            if history.holds(config, history.ObjectName):
                raise SettingsError(
                    f"The config of trial {attempt.trial_id} has objects that the history holds "
                    "only by name, so it cannot be trained again. Search over strings."
                )
            done = int(results.rows["training_iteration"].iloc[each]) - 1
            schedule[done if schedule else 0] = config
    return schedule


def _name_of(schedule: Schedule) -> str:
    unseeded = {start: _seeded(config, 0, True) for start, config in schedule.items()}
    return f"{zlib.crc32(f'{text_of(unseeded)}{checksum(unseeded)}'.encode()):08x}"


def _folder_name(trainable: type[PoolTrainable], *parts: object) -> str:
    """Other code gets another folder, so that nothing stale is taken for its result."""
    return f"{zlib.crc32(repr((sorted(trainable._checksums.items()), parts)).encode()):08x}"


def _seeded(config: Mapping[str, Any], seed: int, is_fresh: bool) -> dict[str, Any]:
    """Code that seeds itself from `config["seed"]` gets a fresh seed too."""
    own = {"seed": seed} if is_fresh and "seed" in config else {}
    return {**config, **own, NAMESPACE: {**(config.get(NAMESPACE) or {}), "seed": seed}}


def _as_config(
    changes: dict[str, Any], config: Mapping[str, Any], trainable: type[PoolTrainable]
) -> tuple[dict[str, Any], list[str]]:
    """`refit`'s keywords as a trial's config, and the hyperparameters that the winner lacks."""
    new = [key for key in changes if key not in config and key != NAMESPACE]
    settings = {key: changes[key] for key in new if key in declarations(trainable._settings_class)}
    others = {key: value for key, value in changes.items() if key not in settings}
    return overlaid(others, {NAMESPACE: settings}), [key for key in new if key in others]


def _curve(scores: pd.DataFrame, trial: TrialRecord) -> np.ndarray:
    """A training that has ended by itself keeps its last score."""
    curve = scores.loc[trial.id]
    if trial.end == "failed" or trial.result.get("diverged"):
        return np.full(len(curve), np.nan)
    is_after = curve.index > trial.iteration
    return curve.mask(is_after, curve.ffill()).to_numpy(float)
