import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.schedulers.resource_changing_scheduler import DistributeResources

from tests import toys
from tests.toys import PLAIN, assert_close, plain_training
from tests.trial import sweeps
from tune_sgd import load_model

pytestmark = pytest.mark.slow

GOAL = {"metric": "val_loss", "mode": "min"}
PAIR = {"num_workers": 2, "coordinator_cpus": 0}
#: Takes both of the small Ray's CPUs, so that trials run one after another.
ALONE = {"num_workers": 0, "resources_per_worker": {"CPU": 2}}


def final_weights(trial):
    return toys.flat(load_model(trial.checkpoint, toys.mlp))


def lengths(analysis):
    return {t.config["lr"]: t.last_result["training_iteration"] for t in analysis.trials}


def test_asha_stops_bad_and_diverged_trials_and_each_keeps_its_model(small_ray, tmp_path):
    analysis = sweeps.run(
        sweeps.trainable(stop_on_divergence=True, **PAIR, **PLAIN),
        tmp_path,
        config={"lr": tune.grid_search([1e30, 0.03, 1e-4, 1e-5])},
        scheduler=schedulers.ASHAScheduler(max_t=6, grace_period=2, reduction_factor=2),
        max_concurrent_trials=1,
        **GOAL,
    )
    assert lengths(analysis) == {1e30: 1, 0.03: 6, 1e-4: 2, 1e-5: 2}
    assert analysis.best_config == {"lr": 0.03}
    assert_close(final_weights(analysis.trials[1]), plain_training(epochs=6, config={"lr": 0.03}))
    assert_close(final_weights(analysis.trials[2]), plain_training(epochs=2, config={"lr": 1e-4}))


def test_a_trial_that_hyperband_paused_equals_an_unbroken_one(small_ray, tmp_path, trainer):
    settings = {"config": {"dropout": 0.2}, "batch_size": 6}
    results = sweeps.fit(
        sweeps.trainable(steps_per_iteration=7, **PAIR, **settings),
        tmp_path,
        9,
        # The best of each bracket comes first, so that it has to wait for the others.
        {"lr": tune.grid_search([0.02 / 2**n for n in range(9)])},
        scheduler=schedulers.HyperBandScheduler(max_t=9),
        **GOAL,
    )
    resumed = [
        r
        for r in results
        if r.metrics["iterations_since_restore"] < r.metrics["training_iteration"]
    ]
    longest = max(resumed, key=lambda result: result.metrics["global_step"])
    unbroken = trainer(**settings | {"config": {"dropout": 0.2, "lr": longest.config["lr"]}})
    unbroken.train(longest.metrics["global_step"])
    assert_close(unbroken, load_model(longest.checkpoint, toys.mlp), tolerance=0)


def test_median_stopping(small_ray, tmp_path):
    rule = schedulers.MedianStoppingRule(
        "training_iteration", grace_period=2, min_samples_required=2
    )
    config = {"lr": tune.grid_search([0.03, 0.02, 1e30, 1e-5])}
    analysis = sweeps.run(
        sweeps.trainable(**ALONE),
        tmp_path,
        5,
        config=config,
        scheduler=rule,
        max_concurrent_trials=1,
        **GOAL,
    )
    assert lengths(analysis) == {0.03: 5, 0.02: 5, 1e30: 2, 1e-5: 2}


def test_optuna_searches_settings_and_hyperparameters(small_ray, tmp_path):
    from ray.tune.search.optuna import OptunaSearch

    space = {"lr": tune.loguniform(1e-4, 0.05), "batch_size": tune.quniform(8, 32, 8)}
    search = OptunaSearch(seed=0)
    results = sweeps.fit(
        sweeps.trainable(**ALONE), tmp_path, 2, space, search_alg=search, num_samples=5, **GOAL
    )
    rows = [result.metrics for result in results]
    assert [trial.value for trial in search._ot_study.trials] == [row["val_loss"] for row in rows]
    assert [row["batch_size"] for row in rows] == [row["config"]["batch_size"] for row in rows]


def test_a_search_over_num_workers_finds_no_difference(small_ray, tmp_path):
    config = {"num_workers": tune.grid_search([0, 1, 2])}
    analysis = sweeps.run(sweeps.trainable(coordinator_cpus=0, **PLAIN), tmp_path, 2, config=config)
    assert [trial.last_result["num_workers"] for trial in analysis.trials] == [1, 1, 2]
    for trial in analysis.trials:
        assert_close(final_weights(trial), plain_training(epochs=2))


def test_a_surviving_trial_grows_and_learns_the_same(small_ray, tmp_path):
    distribute = DistributeResources(add_bundles=True)

    def once_alone(controller, trial, result, scheduler):
        # Until then it would grow as soon as the other trial happened to be paused or slow.
        if len(controller.get_live_trials()) == 1:
            return distribute(controller, trial, result, scheduler)

    def stop(trial_id, result):
        short = result["config"]["short"]
        return short or (result["num_workers"] == 2 and result["iterations_since_restore"] == 2)

    analysis = sweeps.run(
        sweeps.trainable(coordinator_cpus=0, **PLAIN, config={"lr": 0.002}),
        tmp_path,
        config={"short": tune.grid_search([True, False])},
        scheduler=schedulers.ResourceChangingScheduler(resources_allocation_function=once_alone),
        stop=stop,
        reuse_actors=False,
        **GOAL,
    )
    survivor = analysis.trials[1]
    workers = analysis.trial_dataframes[survivor.trial_id]["num_workers"].tolist()
    assert workers == [1] * (len(workers) - 2) + [2, 2]
    assert_close(final_weights(survivor), plain_training(epochs=len(workers), config={"lr": 0.002}))
