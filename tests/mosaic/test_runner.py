"""Real Composer on two plain processes."""

import gc
import math
import pickle
import threading

import pytest

composer = pytest.importorskip("composer")

import torch  # noqa: E402

from tests import toys  # noqa: E402
from tests.conftest import ROOT  # noqa: E402
from tests.mosaic.recipes import make_trainer, unbroken  # noqa: E402
from tests.quick_trainer import processes  # noqa: E402
from tune_sgd import CheckpointError, SettingsError  # noqa: E402
from tune_sgd.checkpoint import file as checkpoint  # noqa: E402
from tune_sgd.mosaic import MosaicTrainer  # noqa: E402
from tune_sgd.mosaic.settings import ComposerSettings  # noqa: E402
from tune_sgd.pool.pool import Pool  # noqa: E402
from tune_sgd.pool.session import Session  # noqa: E402
from tune_sgd.settings.sources import resolve  # noqa: E402
from tune_sgd.utils.serialization import Serialized  # noqa: E402

ACCURACY = "metrics/eval/MulticlassAccuracy"


def settings_of(init=make_trainer, settings=None, **config):
    bound = MosaicTrainer.as_trainable(
        init, trainer_init_config=config, num_workers=2, **settings or {}
    )
    return resolve(ComposerSettings, bound._bound, default_seed=7)


class Trials:
    """One trial after another on a warm pool."""

    def __init__(self):
        spec = settings_of()
        self.session = Session(Pool(processes.ProcessLauncher(spec.pool), spec), spec)

    def begin(self, *args, saved=None, **config):
        self.session.begin(settings_of(*args, **config))
        if saved:
            self.session.load(saved)
        return self

    def rows(self, most=99):
        rows = []
        while len(rows) < most and not (rows and rows[-1]["done"]):
            rows.append(self.session.change(lambda runner: runner.iterate())[0])
        return rows

    def save(self):
        return self.session.read(lambda runner: runner.save(None))[0]

    def weights(self):
        return torch.cat(
            [w.double().flatten() for w in checkpoint.read(self.save())["models"][0].values()]
        )

    def call(self, function):
        code = Serialized.of(function, "fn")
        return pickle.loads(self.session.read(lambda runner: runner.call_function(code))[0])


@pytest.fixture(scope="module")
def trials():
    trials = Trials()
    yield trials
    trials.session.close()


@pytest.mark.parametrize(
    ("duration", "interval", "steps"),
    [
        ("5ep", "1ep", [5, 10, 15, 20, 25]),
        ("1ep", "1ep", [5]),
        ("1ba", "1ep", [1]),
        ("10ba", "1ep", [5, 10]),
        ("12ba", "1ep", [5, 10, 12]),
        ("3ep", "2ep", [10, 15]),
        ("2ep", "4ba", [4, 8, 10]),
        ("2ep", "5ba", [5, 10]),
    ],
)
def test_one_row_for_each_interval_with_its_own_evaluation(trials, duration, interval, steps):
    expected = trials.call(lambda: unbroken({"duration": duration}))[1]
    rows = trials.begin(make_trainer, {"report_interval": interval}, duration=duration).rows()
    assert [row["global_step"] for row in rows] == steps
    scores = [row[ACCURACY] for row in rows if not math.isnan(row.get(ACCURACY, math.nan))]
    assert scores == pytest.approx(expected[1:] if interval == "2ep" else expected)


def test_a_stored_checkpoint_goes_on_as_the_unbroken_run(trials):
    expected, _ = trials.call(lambda: unbroken({}))
    rows = trials.begin(saved=ROOT / "tests" / "data" / "composer_format_1.pt").rows()
    assert [row["epoch"] for row in rows] == [3, 4]
    toys.assert_close(trials.weights(), expected)


def test_everything_logged_arrives_once_as_plain_python(trials):
    rows = trials.begin(duration="5ep", eval_interval="2ep", log_keys=["never"]).rows()
    assert [(row["dummy/tensor"], row["dummy/text"]) for row in rows] == [
        (n / 2, f"epoch {n}") for n in range(1, 6)
    ]
    assert [row["dummy/at_init"] == 1 for row in rows] == [True] + [False] * 4
    assert [math.isnan(row.get(ACCURACY, math.nan)) for row in rows] == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert all(math.isnan(row["never"]) for row in rows)
    assert rows[0]["dummy/pid_0"] != rows[0]["dummy/pid_1"]
    monitored = [
        key for key in rows[-1] if key.startswith(("lr-", "throughput/", "l2_norm/", "time/"))
    ]
    assert {key.split("/")[0] for key in monitored} == {"lr-SGD", "throughput", "l2_norm", "time"}
    assert not [key for key in monitored for row in rows if math.isnan(row[key])]
    assert {type(value) for row in rows for value in row.values()} <= {int, float, str, bool}


@pytest.mark.parametrize(
    ("keep", "loggers"),
    [(False, {"RayLogger"}), (True, {"RayLogger", "InMemoryLogger", "ProgressBarLogger"})],
)
def test_other_loggers_go_unless_they_are_kept(trials, keep, loggers):
    def init(config):
        trainer = make_trainer(config)
        assert {type(each).__name__ for each in trainer.logger.destinations} == loggers
        return trainer

    assert trials.begin(init, {"keep_loggers": keep}).rows(1)[0]["dummy/text"] == "epoch 1"


@pytest.mark.parametrize(
    ("interval", "config"), [("1ep", {}), ("3ba", {}), ("1ep", {"torch_scheduler": True})]
)
def test_weights_equal_one_unbroken_fit_also_across_a_pause(trials, interval, config):
    expected, _ = trials.call(lambda: unbroken(config))
    settings = {"report_interval": interval}
    trials.begin(make_trainer, settings, **config).rows(2)
    saved = trials.save()
    trials.rows()
    assert torch.equal(trials.weights(), expected)
    # An unrelated change makes the restore rebuild the schedule, which must come out the same.
    for change in ({}, {"unrelated": 1}):
        trials.begin(make_trainer, settings, saved=saved, **config, **change).rows()
        assert torch.equal(trials.weights(), expected)


@pytest.mark.parametrize("config", [{"alpha_f": 0.5}, {"torch_scheduler": True}])
def test_a_mutated_rate_takes_effect_and_lasts(trials, config):
    settings = {"report_interval": "1ba"}
    expected = trials.begin(make_trainer, settings, lr=0.01, **config).rows()
    trials.begin(make_trainer, settings, lr=0.1, **config | {"alpha_f": 0.0}).rows(7)
    trials.begin(make_trainer, settings, saved=trials.save(), lr=0.01, momentum=0.5, **config)
    rows = trials.rows(5)
    rows += trials.begin(
        make_trainer, settings, saved=trials.save(), lr=0.01, momentum=0.5, **config
    ).rows()
    assert [row["lr-SGD/group0"] for row in rows] == [row["lr-SGD/group0"] for row in expected[7:]]
    assert {row["momentum"] for row in rows} == {0.5}


def test_a_trial_with_no_seed_of_its_own_repeats(trials):
    first, second = (trials.begin(trainer_seed=None).rows(1) and trials.weights() for _ in range(2))
    assert torch.equal(first, second)


def test_a_diverged_trial_reports_the_worst_to_its_end(trials):
    rows = trials.begin(lr=1e38, weight_decay=1e3).rows()
    assert [
        (row["epoch"], row["diverged"], row["loss/train/total"], row[ACCURACY]) for row in rows
    ] == [(n, True, 1e30, 0) for n in (1, 2, 3, 4)]


def test_reused_replicas_keep_nothing_of_earlier_trials(trials):
    def alive():
        gc.collect()
        kinds = (composer.Trainer, composer.State, torch.nn.Sequential)
        return sum(type(each) in kinds for each in gc.get_objects()), threading.active_count()

    counts = []
    for most in (1, 99, 1, 99, 1):
        trials.begin().rows(most)
        counts.append(trials.call(alive))
    assert counts[0] == counts[2] == counts[4]


def test_bad_input(trainer):
    with pytest.raises(SettingsError, match=r"trainer_init_per_worker\(config\)"):
        MosaicTrainer(lambda: None)
    with pytest.raises(SettingsError, match="'1ep' or '50ba'"):
        MosaicTrainer(make_trainer, report_interval="0.5dur")
    for init, config, message in [
        (lambda config: toys.mlp({}), {}, r"returned a Sequential\. Expected a composer\.Trainer"),
        (make_trainer, {"duration": None}, "max_duration"),
        (make_trainer, {"log_keys": "loss"}, "log_keys='loss'"),
    ]:
        with pytest.raises(SettingsError, match=message):
            Trials().begin(init, **config).rows()


def test_checkpoints_of_the_other_kind_are_refused(trials, trainer, tmp_path):
    trials.begin().rows(1)
    trials.session.save(tmp_path / "composer.pt")
    with pytest.raises(CheckpointError, match="Composer"):
        trainer(0).restore(tmp_path / "composer.pt")
    with pytest.raises(CheckpointError, match="not saved by a Composer trial"):
        trials.session.load(trainer(0).save(tmp_path / "plain.pt"))
