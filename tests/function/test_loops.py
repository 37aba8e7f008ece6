"""Loops of many shapes: against the untouched script, and resumed against unbroken."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

from tests import toys
from tests.function import scripts
from tune_sgd import TrialContext, load_model
from tune_sgd.checkpoint.file import read


def reported(rows):
    return [toys.scores(row) | {"test_loss": row.get("test_loss")} for row in rows]


@pytest.mark.parametrize(("workers", "backend"), [(1, "auto"), (2, "shm"), (3, "shm"), (3, "gloo")])
def test_a_loop_learns_and_reports_what_the_untouched_script_does(trials, workers, backend):
    settings = {"backend": backend, "shard_validation": backend == "gloo" or None}
    for train in scripts.ALL:
        plain = scripts.untouched(train)
        if "test_loss" in plain.reports[-1]:
            plain.reports[-2:] = [plain.reports[-2] | plain.reports[-1]]
        rows = trials.of(train, workers, settings=settings).rows()
        for row, expected in zip(rows, plain.reports, strict=True):
            assert {key: row[key] for key in expected} == pytest.approx(expected, abs=2e-5), train
        trained = plain.modules[: 2 if train is scripts.gan else 1]
        toys.assert_close(trials.weights(), toys.flat(trained), 2e-5)
        assert [row["done"] for row in rows] == [False] * (len(rows) - 1) + [True]


@pytest.mark.parametrize("train", scripts.ALL)
def test_resumed_at_every_result_equals_unbroken(trials, train):
    """With dropout, BatchNorm and shuffling."""
    unbroken = trials.of(train, random=True).rows()
    weights, saved, rows = trials.weights(), None, []
    for _ in unbroken:
        rows += trials.of(train, saved=saved, random=True).rows(1)
        saved = trials.save()
    assert reported(rows) == reported(unbroken)
    assert rows[-1]["done"]
    assert torch.equal(trials.weights(), weights)


def test_a_checkpoint_of_a_restored_trial_that_has_not_run_is_whole(trials):
    train = scripts.reporting_inside_epochs
    unbroken = trials.of(train, random=True).rows()
    trials.of(train, random=True).rows(4)
    again = trials.of(train, saved=trials.save(), random=True).save()
    assert reported(trials.of(train, saved=again, random=True).rows()) == reported(unbroken[4:])


def test_a_resume_inside_an_epoch_may_change_the_worker_count(trials):
    train = scripts.reporting_inside_epochs
    trials.of(train).rows(4)
    trials.of(train, 3, trials.save()).rows()
    toys.assert_close(trials.weights(), scripts.untouched(train).modules[0])


def test_a_plain_context_learns_what_one_worker_does(trials):
    models = []

    def train(config, trial):
        model, optimizer, loader, _ = scripts.parts(config, trial)
        models.append(model)
        for _ in trial.epochs(2):
            scripts.one_epoch(model, optimizer, loader)
        return trial.report(steps=trial.global_step)

    trials.of(train, 1, random=True).rows()
    backward = torch.autograd.backward
    assert train({"random": True}, TrialContext(seed=7)) == {"steps": 12}
    assert torch.equal(toys.flat(models), trials.weights())
    assert torch.autograd.backward is backward


@pytest.mark.parametrize("count", [42, 43])
@pytest.mark.parametrize("drop_last", [False, True])
def test_training_totals_divided_by_a_length_are_means(trials, count, drop_last):
    def train(config, trial):
        model, optimizer = trial.prepare(model := toys.classifier({}), toys.sgd(model, {}))
        loader = trial.prepare(DataLoader(toys.points(count, classes=3), 10, drop_last=drop_last))
        before = len(loader), len(loader.dataset)
        for _ in trial.epochs(1):
            by_batch = by_sample = correct = 0
            for inputs, target in loader:
                optimizer.zero_grad()
                (loss := functional.cross_entropy(output := model(inputs), target)).backward()
                optimizer.step()
                by_batch, by_sample = by_batch + loss.item(), by_sample + loss.item() * len(target)
                correct += (output.argmax(1) == target).sum().item()
            size = len(loader.dataset)
            own = {"train_a": by_batch / len(loader), "train_b": by_sample / size}
            trial.report(**own, train_c=correct / size, lengths=sum(before))
            trial.report(**scripts.evaluate(model, loader, "again"))

    first, second = scripts.untouched(train).reports
    (row,) = trials.of(train).rows()
    # With drop_last, a rank's part of an odd length is rounded.
    slack = 0.03 if drop_last and count % 2 else 1e-5
    assert {key: row[key] for key in first | second} == pytest.approx(first | second, rel=slack)


@pytest.mark.parametrize(
    "mutation", [{"lr": 0.2}, {"weight_decay": 0.3}, {"dropout": 1.0}, {"batch_size": 5}]
)
def test_a_mutation_takes_effect_under_a_scheduler(trials, mutation):
    trials.of(scripts.ordinary).rows(2)
    rows = trials.of(scripts.ordinary, saved=trials.save(), **mutation).rows()
    model = toys.initial(toys.classifier)
    optimizer = toys.sgd(model, {})
    for epoch, factor in enumerate([1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]):
        config = {"lr": 0.05, "weight_decay": 0, "dropout": 0, "batch_size": 8}
        config |= mutation if epoch > 1 else {}
        optimizer.param_groups[0].update(
            lr=config["lr"] * factor, weight_decay=config["weight_decay"]
        )
        model[2].p = config["dropout"]
        loader = DataLoader(toys.points(42, classes=3), config["batch_size"])
        scripts.one_epoch(model, optimizer, loader)
    toys.assert_close(trials.weights(), model)
    assert rows[0]["lr"] == pytest.approx(mutation.get("lr", 0.05) / 2)


def test_a_mutated_rate_reaches_a_group_that_the_loop_added(trials):
    donor = trials.of(scripts.unfreezing).rows(3)[-1]
    trials.of(scripts.unfreezing).rows(2)
    (clone,) = trials.of(scripts.unfreezing, saved=trials.save(), lr=0.6).rows(1)
    assert (clone["lr"], clone["lr_1"]) == pytest.approx((2 * donor["lr"], 2 * donor["lr_1"]))


def test_a_clone_makes_its_donors_split_and_trials_share_a_cached_one(trials, tmp_path):
    def split():
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return random_split(TensorDataset(torch.arange(20.0)), [10, 10])

    def train(config, trial):
        own, shared = random_split(range(20), [10, 10])[0], trial.cached(split)[0]
        for _ in trial.epochs(3):
            trial.report(own=own.indices, shared=shared.indices, mark=hasattr(shared, "mark"))
            shared.mark = True

    (donor,) = trials.of(train, settings={"seed": 1}).rows(1)
    (clone,) = trials.of(train, saved=trials.save(), settings={"seed": 2}).rows(1)
    (other,) = trials.of(train, settings={"seed": 2}).rows(1)
    assert donor["own"] == clone["own"] != other["own"]
    assert sorted(set(donor["own"])) == sorted(donor["own"])
    assert donor["shared"] == other["shared"]
    assert not other["mark"]
    assert (tmp_path / "calls").read_text() == "xx"
    assert trials.of(train, settings={"data_seed": 1}).rows(1)[0]["shared"] != donor["shared"]


def test_a_trial_cannot_change_what_is_cached_for_the_next(trials):
    def load(size):
        return TensorDataset(torch.ones(size)), torch.ones(2), nn.Linear(1, 1)

    def train(config, trial):
        data, vector, layer = trial.cached(load, config["size"])
        trial.report(total=data.tensors[0].sum() + vector.sum(), bias=layer.bias[0])
        vector += 1
        layer.bias.data += 1
        data.tensors[0].add_(config["step"])

    runs = [(3, 0), (3, 1), (3, 0), (4, 0)]
    rows = [trials.of(train, size=size, step=step).rows()[0] for size, step in runs]
    assert [row["total"] for row in rows] == [5, 5, 5, 6]
    assert len({row["bias"] for row in rows}) == 1


def test_gather_joins_split_rows_and_a_small_or_streamed_loader_is_read_whole(trials):
    def train(config, trial):
        model = toys.classifier({})
        sets = {"cut": toys.points(7, classes=3), "tiny": toys.points(2, classes=3)}
        sets["stream"] = toys.Stream(sets["cut"])
        for name, data in sets.items():
            batches = list(trial.prepare_eval(DataLoader(data, 4)))
            rows = torch.cat([model(inputs) for inputs, _ in batches]).detach()
            everyone = trial.gather(rows) if name == "cut" else rows
            trial.report(**{name: everyone.sum(), f"{name}_rows": len(everyone)})

    (row,) = trials.of(train, 3, settings={"shard_validation": True}).rows()
    expected = {k: v for each in scripts.untouched(train).reports for k, v in each.items()}
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_scaled_loss_and_a_mean_over_tokens_are_reported_as_one_process_does(trials):
    def train(config, trial):
        model = trial.prepare(toys.classifier({}))
        loader, validation = scripts.loaders(config, trial)
        for _ in trial.epochs(1):
            scaled = summed = 0
            for inputs, target in itertools.islice(loader, 5):
                loss = functional.cross_entropy(model(inputs), target, ignore_index=0)
                (loss := loss / 3 * 2).backward()
                total = model(inputs).square().sum()
                (total / len(inputs)).backward()
                scaled, summed = scaled + loss.item(), summed + total.item() / len(inputs)
            total = tokens = 0
            for inputs, target in validation:
                each = functional.cross_entropy(
                    model(inputs), target, ignore_index=0, reduction="none"
                )
                total, tokens = total + each.sum().item(), tokens + (target != 0).sum().item()
                trial.loss_weight((target != 0).sum())
            trial.report(train_scaled=scaled, train_summed=summed, val_loss=total / tokens)

    (expected,) = scripts.untouched(train).reports
    for splits in (None, True):
        (row,) = trials.of(train, 3, settings={"shard_validation": splits}).rows()
        assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_backward_changes_no_other_tensor_and_says_what_that_means(trials):
    def train(config, trial):
        model = trial.prepare(toys.classifier({}))
        loader, _ = scripts.loaders(config, trial)
        for _, (inputs, target) in trial.steps(1, loader):
            loss = functional.cross_entropy(model(inputs), target, ignore_index=0)
            before = loss.item()
            (loss / 2).backward()
            with warnings.catch_warnings(record=True, action="always") as caught:
                trial.report(train_loss=loss, is_kept=loss.item() == before)
            trial.report(said=" ".join(str(each.message) for each in caught))

    (row,) = trials.of(train, 3).rows()
    assert row["is_kept"]
    assert "'train_loss' is averaged over the ranks by their samples" in row["said"]


def test_validation_samples_leave_a_test_set_whole(trials):
    with pytest.warns(UserWarning, match="first loader only"):
        row = trials.of(scripts.unfreezing, 0, settings={"validation_samples": 5}).rows()[-1]
    model = toys.classifier({})
    model.load_state_dict(read(trials.save())["models"][0])
    whole = scripts.evaluate(model, DataLoader(toys.points(17, 2, classes=3)))
    assert row["test_loss"] == pytest.approx(whole["val_loss"])


def test_load_model_gives_the_module_for_inference(trials, tmp_path):
    def train(config, trial):
        model, optimizer, loader, _ = scripts.parts(config, trial)
        average = trial.prepare(torch.optim.swa_utils.AveragedModel(model))
        trial.prepare_inference(average.module)
        for _ in trial.epochs(3):
            scripts.one_epoch(model, optimizer, loader)
            average.update_parameters(model)
            trial.report(score=1)

    trials.of(train).rows(1)
    trials.of(train, saved=trials.save()).rows()
    (tmp_path / "saved.pt").write_bytes(trials.save())
    expected = scripts.untouched(train).modules[1].module
    toys.assert_close(toys.flat(load_model(tmp_path / "saved.pt", toys.classifier)), expected)


def test_validation_samples_are_the_first(trials):
    (row,) = trials.of(scripts.ordinary, 3, settings={"validation_samples": 11}, epochs=1).rows()
    model = scripts.untouched(scripts.ordinary, epochs=1).modules[0]
    first = DataLoader(TensorDataset(*toys.points(23, 1, classes=3)[:11]))
    assert row["val_loss"] == pytest.approx(scripts.evaluate(model, first)["val_loss"])


def test_data_per_rank_counts_by_its_samples_and_resumes(trials):
    data = toys.points(10, classes=3)

    def train(config, trial):
        model, optimizer = trial.prepare(model := toys.classifier({}), toys.sgd(model, {}))
        own = TensorDataset(*(data[:7] if trial.world_rank else data[7:]))
        for _, batch in trial.steps(4, DataLoader(own, 2)):
            scripts.one_epoch(model, optimizer, [batch])
            trial.report(score=1.0)

    trials.of(train, settings={"shard_data": False}).rows(3)
    trials.of(train, saved=trials.save(), settings={"shard_data": False}).rows()
    batches = [data[rows] for rows in ([7, 8, 0, 1], [9, 2, 3], [4, 5], [6])]
    oracle = toys.plain_training(batches, 1, toys.classifier, criterion=functional.cross_entropy)
    toys.assert_close(trials.weights(), oracle)


def test_gradients_larger_than_a_bucket_and_an_adversarial_pass(trials):
    def train(config, trial):
        wide = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        model, optimizer = trial.prepare(wide, toys.sgd(wide, {"lr": 0.01}))
        for _, (inputs, target) in trial.steps(3, scripts.loaders(config, trial)[0]):
            functional.cross_entropy(
                model(inputs.requires_grad_()), target, reduction="sum"
            ).backward()
            scripts.one_epoch(model, optimizer, [((inputs + inputs.grad / 10).detach(), target)])
        trial.report(score=1.0)

    trials.of(train, 3).rows()
    toys.assert_close(trials.weights(), scripts.untouched(train).modules[0])


def test_load_model_gives_the_trained_modules(trials, tmp_path):
    def gan(config):
        return scripts.classifier(config), nn.Sequential(
            nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)
        )

    for train, creator, count in [
        (scripts.unfreezing, scripts.classifier, 1),
        (scripts.gan, gan, 2),
    ]:
        trials.of(train, width=5).rows()
        (tmp_path / "saved.pt").write_bytes(trials.save())
        expected = scripts.untouched(train, width=5).modules[:count]
        toys.assert_close(toys.flat(load_model(tmp_path / "saved.pt", creator)), expected)
