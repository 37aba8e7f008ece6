"""Real Composer on real actors."""

import os
import runpy
import signal
from pathlib import Path

import pytest

composer = pytest.importorskip("composer")

import ray  # noqa: E402
from ray import tune  # noqa: E402

from tests import toys  # noqa: E402
from tests.conftest import ROOT  # noqa: E402
from tests.manual.pages import run_page  # noqa: E402
from tests.mosaic.recipes import make_trainer, unbroken  # noqa: E402
from tests.trial import sweeps  # noqa: E402
from tune_sgd import PopulationBasedTraining, ReplicaError, SettingsError, load_model, sweep  # noqa: E402
from tune_sgd.mosaic import MosaicTrainable, MosaicTrainer  # noqa: E402

ACCURACY = "metrics/eval/MulticlassAccuracy"


class Fault(composer.Callback):
    def __init__(self, proof, action):
        self.proof, self.action = Path(proof), action

    def after_forward(self, state, logger):
        if state.timestamp.batch == 7 and os.environ["RANK"] == "1" and not self.proof.exists():
            self.proof.touch()
            self.action()


def fit(tmp_path, action, **settings):
    config = {
        "duration": "5ep",
        "eval_interval": "2ep",
        "callbacks": lambda: [Fault(tmp_path / "fired", action)],
    }
    run_config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    return MosaicTrainer(
        make_trainer,
        trainer_init_config=config,
        num_workers=2,
        run_config=run_config,
        seed=7,
        **settings,
    ).fit()


@pytest.mark.release
def test_fit_through_the_loss_of_a_replica(small_ray, tmp_path, trainer):
    result = fit(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL), max_retries=1)
    frame = result.metrics_dataframe
    assert frame["epoch"].tolist() == [1, 2, 3, 4, 5]
    assert frame[ACCURACY].notna().tolist() == [False, True, False, True, True]
    assert (result.metrics["dummy/text"], result.metrics["restarts"]) == ("epoch 5", 1)
    expected, _ = trainer(2).apply_all_workers(
        lambda: unbroken({"duration": "5ep", "eval_interval": "2ep"})
    )[0]
    model = load_model(
        result.checkpoint, lambda _: composer.models.ComposerClassifier(toys.classifier({}), 3)
    )
    toys.assert_close(expected, model, tolerance=0)


def test_an_error_on_one_rank_and_a_request_that_cannot_fit(small_ray, tmp_path):
    with pytest.raises(ReplicaError, match=r"(?s)Rank 1 .* ZeroDivisionError.*after_forward"):
        fit(tmp_path, lambda: 1 / 0)
    with pytest.raises(SettingsError, match="needs 3 CPUs"):
        MosaicTrainer(make_trainer, num_workers=3).fit()


def test_asha_stops_trials_on_a_key_that_comes_late(small_ray, tmp_path):
    config = {
        "trainer_init_per_worker": make_trainer,
        "num_workers": 2,
        "coordinator_cpus": 0,
        "seed": 7,
    }
    config["trainer_init_config"] = {"eval_interval": "2ep", "log_keys": [ACCURACY]}
    config["lr"] = tune.grid_search([0.2, 1e-5, 1e-6])
    asha = tune.schedulers.ASHAScheduler(grace_period=2, reduction_factor=4)
    analysis = sweeps.run(
        MosaicTrainable,
        tmp_path,
        config=config,
        scheduler=asha,
        metric=ACCURACY,
        mode="max",
        max_concurrent_trials=1,
    )
    assert sweeps.errors(analysis) == [None] * 3
    assert [trial.last_result["epoch"] for trial in analysis.trials] == [4, 2, 2]
    assert len({trial.last_result["dummy/pid_1"] for trial in analysis.trials}) == 1


def test_pbt(small_ray, tmp_path):
    pbt = PopulationBasedTraining(
        custom_explore_fn=lambda config: {"lr": 0.07},
        synch=True,
        quantile_fraction=0.5,
        perturbation_interval=2,
    )
    # With a final factor of 1 the schedule is flat, so the rate in use is the config's.
    trainable = MosaicTrainer.as_trainable(
        make_trainer,
        trainer_init_config={"alpha_f": 1.0},
        num_workers=2,
        coordinator_cpus=0,
        seed=7,
    )
    results = sweeps.fit(
        trainable,
        tmp_path,
        9,
        {"lr": tune.grid_search([1e-6, 0.2])},
        scheduler=pbt,
        metric=ACCURACY,
        mode="max",
    )
    assert not results.errors
    clone = results[0].metrics_dataframe
    assert clone["lr-SGD/group0"].tolist() == pytest.approx([1e-6, 1e-6, 0.07, 0.07])
    assert clone["epoch"].tolist() == [1, 2, 3, 4]


@pytest.mark.release
def test_the_example(small_ray, tmp_path):
    main = runpy.run_path(str(ROOT / "examples" / "composer_digits.py"), run_name="example")["main"]
    assert main([f"--storage={tmp_path}"]).metrics[ACCURACY] > 0.9


def test_fit_starts_ray_through_init(monkeypatch):
    def record_node():
        raise LookupError(ray._private.node.Node.__name__)

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", record_node)
    with pytest.raises(LookupError, match="LocalNode"):
        MosaicTrainer(make_trainer).fit()


def test_the_manuals_page_and_scoring_its_winner(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = run_page("composer", {"make_trainer": make_trainer})
    assert script["result"].metrics["epoch"] > 0
    experiment = sweep(script["trainable"], {}, path="results", metric=ACCURACY, mode="max")

    def make_model(config):
        return composer.models.ComposerClassifier(toys.classifier(config), num_classes=3)

    model = experiment.best_model(make_model)
    inputs, targets = toys.points(20, classes=3).tensors
    expected = model((inputs, targets)).argmax(1).eq(targets).float().mean()
    scores = experiment.evaluate(make_model, toys.points(20, classes=3))
    assert scores["test_accuracy"] == pytest.approx(expected.item())
