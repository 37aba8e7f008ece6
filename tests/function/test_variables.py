"""Plain values that the loop changes, as variables or attributes, survive a resume."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests import toys
from tests.function import scripts
from tests.function.scripts import evaluate, one_epoch, parts
from tests.trials import assert_resumed_equals_unbroken, spec_of
from tune_sgd import TrainingOperator, load_model
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings


class Stopper:
    def __init__(self, patience):
        self.patience = patience
        self.waited = 0


def counter():
    count = 0

    def count_on():
        nonlocal count
        count += 1
        return count

    return count_on


def warming_up_and_keeping_the_best(config, trial):
    model, optimizer, loader, validation = parts(config, trial)
    done, best, best_state, stopper, calls = 0, 9.0, None, Stopper(4), counter()

    def warm_up():
        nonlocal done
        done += 1
        for group in optimizer.param_groups:
            group["lr"] = 0.6 * min(1, done / 14)

    for number, _ in enumerate(trial.epochs(9)):
        for batch in loader:
            warm_up()
            one_epoch(model, optimizer, [batch])
        loss = trial.report(**evaluate(model, validation), at=number + calls())["val_loss"]
        if loss < best - 0.5:
            best, best_state = loss, copy.deepcopy(model.state_dict())
        else:
            stopper.waited += 1
        if stopper.waited == stopper.patience:
            break
    model.load_state_dict(best_state)
    trial.report(**evaluate(model, validation), best=best)


def sharing_and_rebinding(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    zeros = torch.zeros(3)
    state, total, rng = zeros, torch.zeros(()), np.random.default_rng(0)
    history = {"losses": [], "left": {"a": 1, "b": 2, "c": 3}}
    losses, recent, weights, tag = history["losses"], collections.deque(maxlen=2), None, ""
    for epoch in trial.epochs(3):
        one_epoch(model, optimizer, loader)
        state = state + 1 + zeros
        total += model[0].weight.sum()
        losses.append(rng.random())
        recent.append(epoch)
        tag += history["left"].popitem()[0]
        weights = weights or model.state_dict()
        if not epoch:
            first = total.item()
        sums = [state.sum().item(), total.item(), sum(history["losses"]), sum(recent), first]
        trial.report(sums=[*sums, weights["0.bias"].sum().item()], tag=tag)


def in_helpers_and_inside_epochs(config, trial):
    model, optimizer, loader, _ = parts(config, trial)

    def train_once(scale):
        seen = []
        for index, batch in enumerate(loader, 1):
            one_epoch(model, optimizer, [batch])
            seen.append(index * scale)
            if index % 2 == 0:
                trial.report(seen=sum(seen))
        return len(seen)

    def fit():
        scale, batches = 1.0, 0
        for _ in trial.epochs(2):
            scale = scale / 2 + batches
            batches += train_once(scale)

    fit()


class Cooling(nn.Linear):
    def __init__(self, config):
        super().__init__(4, config.get("outputs", 1))
        self.temperature = config.get("temperature", 4.0)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.temperature *= 0.9
            self.calls += 1
        return super().forward(inputs) / self.temperature * (1 + self.calls / 10)


def with_attributes(config, trial):
    model = nn.Sequential(Cooling({"outputs": 3}))
    model, optimizer = trial.prepare(model, toys.sgd(model, config))
    loader, validation = scripts.loaders(config, trial)
    for _ in trial.epochs(3):
        one_epoch(model, optimizer, loader)
        trial.report(**evaluate(model, validation))


def with_objects_that_were_not_prepared(config, trial):
    global EPOCHS_SEEN
    EPOCHS_SEEN = 0
    model, optimizer, loader, validation = parts(config, trial)
    average, first, part = copy.deepcopy(model), None, model[:2]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=1)
    for _ in trial.epochs(3):
        one_epoch(model, optimizer, loader)
        scaler.scale(model(torch.ones(1, 4)).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        average[0].bias.data.lerp_(part[0].bias, 0.5)
        first = first or copy.deepcopy(model)
        EPOCHS_SEEN += 1
        scores = evaluate(average, validation) | evaluate(first, validation, "first")
        trial.report(**scores, scale=scaler.get_scale(), seen=EPOCHS_SEEN)


def resumed_rows(trials, train, workers=0, **config):
    rows = trials.of(train, workers, **config).rows(1)
    while not rows[-1]["done"]:
        rows += trials.of(train, workers, trials.save(), **config).rows(1)
    return rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "train",
    [
        warming_up_and_keeping_the_best,
        sharing_and_rebinding,
        in_helpers_and_inside_epochs,
        with_attributes,
        with_objects_that_were_not_prepared,
    ],
)
def test_a_loop_resumed_at_every_result_reports_what_plain_torch_does(trials, train):
    expected = scripts.untouched(train).reports
    if "best" in expected[-1]:
        expected[-2:] = [expected[-2] | expected[-1]]
    for row, report in zip(resumed_rows(trials, train), expected, strict=True):
        for key, value in report.items():
            assert row[key] == pytest.approx(value, abs=1e-5), key


def test_each_rank_gets_its_own_values_back(trials):
    def train(config, trial):
        own = 0
        for _ in trial.epochs(2):
            own += trial.world_rank + 1
            trial.report(totals=trial.gather(torch.tensor(own)))

    assert resumed_rows(trials, train, 2)[-1]["totals"] == [2, 4]
    assert_resumed_equals_unbroken(trials, spec_of(FunctionSettings, train=with_attributes))


def test_an_operators_model_keeps_its_attributes(trials):
    settings = toys.REGRESSION | {"model_creator": Cooling, "loss_creator": nn.MSELoss}
    spec = spec_of(OperatorSettings, **settings, num_workers=0)
    _, unbroken = trials.start(spec).rows(2)
    trials.start(spec).rows(1)
    saved = trials.save()
    assert toys.scores(trials.start(spec, saved).rows(1)[0]) == toys.scores(unbroken)
    trials.session.load(saved)
    assert toys.scores(trials.rows(1)[0]) == toys.scores(unbroken)


class Counting(TrainingOperator):
    def setup(self, config):
        self.steps, self.average = 0, copy.deepcopy(self.model)

    def train_batch(self, batch, batch_info):
        self.steps += 1
        metrics = super().train_batch(batch, batch_info)
        self.average[0].bias.data.lerp_(self.model[0].bias, 0.1)
        return metrics | {"steps": self.steps, "average": self.average[0].bias.sum()}


def test_an_operator_keeps_its_own_attributes(trials):
    settings = toys.REGRESSION | {"training_operator_cls": Counting}
    spec = spec_of(OperatorSettings, **settings, num_workers=0)
    _, unbroken = trials.start(spec).rows(2)
    trials.start(spec).rows(1)
    (resumed,) = trials.start(spec, trials.save()).rows(1)
    for key in ("train_steps", "train_average"):
        assert resumed[key] == unbroken[key]


def test_load_model_gives_the_attributes_that_were_scored(trials, tmp_path):
    row = trials.of(with_attributes, 0).rows(2)[-1]
    (tmp_path / "saved.pt").write_bytes(trials.save())
    model = load_model(tmp_path / "saved.pt", lambda _: nn.Sequential(Cooling({"outputs": 3})))
    validation = scripts.loaders({}, scripts.Untouched())[1]
    assert evaluate(model, validation)["val_loss"] == pytest.approx(row["val_loss"])


@pytest.mark.parametrize("results", [1, 3], ids=["inside an epoch", "later"])
def test_a_clone_follows_its_config_and_keeps_what_the_loop_did(trials, results):
    def train(config, trial):
        model, optimizer, loader, _ = parts(config, trial)
        rate, fixed = config["rate"], config["fixed"]
        for epoch in trial.epochs(2):
            derived = config["fixed"] * (epoch + 1)
            for index, batch in enumerate(loader):
                one_epoch(model, optimizer, [batch])
                rate /= 2
                config["steps"] += 1
                if index % 3 == 2:
                    trial.report(values=[rate, fixed, derived, config["steps"]])

    trials.of(train, 0, rate=64.0, fixed=1, steps=0).rows(results)
    (row,) = trials.of(train, 0, trials.save(), rate=128.0, fixed=5, steps=0).rows(1)
    steps = 3 * (results + 1)
    assert row["values"] == [128 / 2**steps, 5, 5 * steps // 6, steps]


def test_batches_and_large_tensors_stay_out_of_a_checkpoint(trials):
    def train(config, trial):
        model, optimizer, loader, _ = parts(config, trial)
        data, large = torch.ones(1000, 1000), torch.zeros(1000, 1000)
        for _ in trial.epochs(2):
            one_epoch(model, optimizer, loader)
            batch = data[:10] * 2
            model.seen = data * 2
            large += 1
            trial.report(score=batch.sum())

    trials.of(train, 0).rows(1)
    saved = trials.save()
    assert len(saved) < 20_000
    with pytest.warns(UserWarning, match="changed `large`, which is too large.*trial.state"):
        trials.of(train, 0, saved).rows()


def test_a_caches_length_does_not_come_back_without_the_cache(trials):
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.length, self.table = 0, None

        def forward(self, length):
            if length > self.length:
                self.length, self.table = length, torch.ones(length)
            return self.table.sum()

    def train(config, trial):
        model = trial.prepare(Caching())
        for _ in trial.epochs(2):
            trial.report(score=model(500_000))

    with pytest.warns(UserWarning, match="`table`"):
        assert resumed_rows(trials, train)[-1]["score"] == 500_000


def test_the_lines_after_a_finished_loop_get_its_last_values(trials):
    def train(config, trial):
        total = 0
        for _ in trial.epochs(config["epochs"]):
            total += 2
            trial.report(score=total)
        total *= 10
        trial.report(final=total)

    trials.of(train, 0, epochs=2).rows()
    assert trials.of(train, 0, trials.save(), epochs=3).rows()[-1]["final"] == 60
