"""Searches replayed on learning curves: the regret of each after so many epochs.

Regret is 0 at the best value known, and 1 at the median random config. Without a folder of public
curves, only the made-up tasks run.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import collections
import multiprocessing
import time

import common
import curves
import numpy as np
import optuna
from curves import EPOCHS, replay
from ray.tune.search.optuna import OptunaSearch

from tune_sgd import AdaptiveSearch

LONGEST = 1000
BUDGETS = (60, 125, 250, 500)
OURS, FOUR = "adaptive", "adaptive, 4 at once"
RANDOM, ASHA, OPTUNA = "random", "random with ASHA", "TPE with Hyperband"


def drawn(task, rng):
    return {key: domain.sample(random_state=rng) for key, domain in task.space.items()}


def at_random(task, seed, stops):
    """With `stops`, by the rule of Tune's ASHA: the best quarter at 1, 4 and 16 goes on."""
    rng = np.random.default_rng(seed)
    rungs = {epoch: [] for epoch in (1, 4, 16) if stops}
    values = []
    while len(values) < LONGEST:
        for epoch, value in enumerate(task.curve(drawn(task, rng)), 1):
            values.append(value)
            if stops and not np.isfinite(value):
                break
            if (earlier := rungs.get(epoch)) is not None:
                is_behind = bool(earlier) and value > np.percentile(earlier, 25)
                earlier.append(value)
                if is_behind:
                    break
    return values


def by_optuna(task, seed):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    pruner = optuna.pruners.HyperbandPruner(max_resource=EPOCHS)
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruner)
    distributions = OptunaSearch.convert_search_space(task.space)
    values = []
    while len(values) < LONGEST:
        trial = study.ask(distributions)
        for epoch, value in enumerate(task.curve(trial.params), 1):
            values.append(value)
            trial.report(value, epoch)
            if not np.isfinite(value) or trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, value)
    return values


def best_so_far(values):
    return np.minimum.accumulate(np.where(np.isfinite(values), values, np.inf))


def regrets(job):
    """For one task, each search's mean regret by epochs. Ours runs anew for each budget."""
    task, first_seed, seeds = job
    runs = collections.defaultdict(list)
    for seed in range(first_seed, first_seed + seeds):
        runs[RANDOM].append(best_so_far(at_random(task, seed, stops=False))[:LONGEST])
        runs[ASHA].append(best_so_far(at_random(task, seed, stops=True))[:LONGEST])
        runs[OPTUNA].append(best_so_far(by_optuna(task, seed))[:LONGEST])
        for name, at_once in ((OURS, 1), (FOUR, 4)):
            searches = (AdaptiveSearch(task.space, "min", EPOCHS, n, seed) for n in BUDGETS)
            runs[name].append([best_so_far(replay(each, task, at_once))[-1] for each in searches])
    rng = np.random.default_rng(first_seed)
    bests = [best_so_far(task.curve(drawn(task, rng)))[-1] for _ in range(500)]
    known = [*bests, *(np.min(each) for each in runs.values()), getattr(task, "lowest", np.inf)]
    # A run with no finite value yet counts as the worst config that has one.
    worst = max(filter(np.isfinite, bests))
    scale = np.median(bests) - min(known)
    return {k: (np.minimum(v, worst).mean(0) - min(known)) / scale for k, v in runs.items()}


def epochs_to(regret, ours):
    """Between the budgets that ran, on a log scale. Outside them, it is the nearest."""
    falling = np.minimum.accumulate(ours)
    return float(np.exp(np.interp(-regret, -falling, np.log(BUDGETS))))


def report(name, mean, is_public):
    rows = [[k, *v[np.subtract(BUDGETS, 1)], v[-1]] for k, v in mean.items() if len(v) == LONGEST]
    rows += [[k, *mean[k], ""] for k in (OURS, FOUR)]
    common.print_table([name, *map(str, BUDGETS), str(LONGEST)], rows)
    behind = max(mean[OURS] - mean[ASHA][np.subtract(BUDGETS, 1)])
    common.target(f"{name}, the most regret above ASHA's", behind, most=0)
    if not is_public:
        return
    for peer, most in ((RANDOM, 125), (OPTUNA, 500)):
        epochs = epochs_to(mean[peer][-1], mean[OURS])
        common.target(f"{name}, epochs to match {LONGEST} of {peer}", epochs, most=most)
    ratios = [epochs_to(mean[OURS][n], mean[FOUR]) / BUDGETS[n] for n in (1, 2)]
    common.target(f"{name}, epochs of 4 at once / of one", max(ratios), most=1.3)


def slowest_ask():
    """In ms, of the asks between 900 and 1,000 trials. The slowest 1% is left out."""
    task = curves.MadeUp("irrelevant", 0)
    search = AdaptiveSearch(task.space, "min", EPOCHS, budget=10**6)
    seconds = []
    names = set()
    while len(names) < 1000:
        start = time.perf_counter()
        job = search.ask()
        seconds += [time.perf_counter() - start] * (len(names) > 900)
        names.add(job.trial_id)
        for epoch, value in enumerate(task.curve(job.config)[job.start : job.stop], job.start + 1):
            search.tell(job.trial_id, epoch, value)
    return 1000 * np.quantile(seconds, 0.99)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="see docs/benchmarks.rst for its files")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    common.target("An ask at 1,000 trials, ms", slowest_ask(), most=20)
    held_out = {k: v[1::2] for k, v in curves.public(args.folder).items()} if args.folder else {}
    with multiprocessing.get_context("fork").Pool() as pool:
        for name, tasks in (held_out | curves.made_up()).items():
            jobs = [(task, 1000 * n + 500, args.seeds) for n, task in enumerate(tasks)]
            each = pool.map(regrets, jobs, chunksize=1)
            mean = {key: np.mean([task[key] for task in each], 0) for key in each[0]}
            report(name, mean, name in held_out)
    common.finish()


if __name__ == "__main__":
    main()
