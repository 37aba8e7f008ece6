import copy
import os
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests import toys
from tests.operator.test_exactness import OwnLoop, OwnStep
from tests.toys import PLAIN, assert_close, plain_training, points, weights
from tune_sgd import ReplicaError, SettingsError, TrainingOperator


def test_hooks_get_the_config_the_info_and_the_position(trainer):
    class Watching(TrainingOperator):
        def setup(self, config):
            self.log = [(config is self.config, config["lr"], self.world_rank, self.world_size)]

        def train_batch(self, batch, batch_info):
            self.log.append((batch_info, self.epoch, self.global_step, self.model.training))
            return super().train_batch(batch, batch_info)

        def validate_batch(self, batch, batch_info):
            self.log.append((batch_info, self.model.training, torch.is_grad_enabled()))

    run = trainer(training_operator_cls=Watching, batch_size=60, config={"lr": 0.01})
    run.train(1)
    run.train(2, info={"note": 1})
    run.validate(info={"note": 2})
    assert run.apply_all_operators(lambda operator: operator.log)[1] == [
        (True, 0.01, 1, 2),
        ({"batch_idx": 0, "global_step": 0}, 0, 0, True),
        ({"note": 1, "batch_idx": 1, "global_step": 1}, 0, 1, True),
        ({"note": 1, "batch_idx": 0, "global_step": 2}, 1, 2, True),
        ({"note": 2, "batch_idx": 0, "global_step": 3}, False, False),
    ]


def test_a_result_has_every_promised_key_as_plain_python(trainer):
    def grouped(model, config):
        groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.2}]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.5, weight_decay=0.01)

    run = trainer(
        model_creator=toys.classifier,
        data_creator=toys.class_data,
        optimizer_creator=lambda model, config: (nn.CrossEntropyLoss(), grouped(model, config)),
        backend="gloo",
    )
    result = run.train() | run.validate()
    assert {type(value) for value in result.values()} == {int, float, str, bool}
    times = ("samples_per_s", "time_setup_s", "time_train_s", "time_val_s")
    for key in ("train_loss", "val_loss", "val_accuracy", *times):
        assert result.pop(key) > 0
    assert result == {
        **{"train_samples": 103, "train_batches": 7, "val_samples": 23, "epoch": 1},
        **{"global_step": 7, "lr": 0.1, "lr_1": 0.2, "momentum": 0.5, "momentum_1": 0.5},
        **{"weight_decay": 0.01, "weight_decay_1": 0.01, "batch_size": 16, "num_workers": 2},
        **{"backend": "gloo", "seed": 7, "restarts": 0, "diverged": False},
    }


def test_metrics_are_weighted_by_samples_and_reduced_as_declared(trainer):
    class Reporting(TrainingOperator):
        reductions = {"tokens": "sum", "train_low": "min", "high": "max", "final": "last"}

        def train_batch(self, batch, batch_info):
            rank = self.world_rank
            metrics = dict.fromkeys(["loss", "low", "high", "final"], torch.tensor(float(rank)))
            own = {"only_first": 5} if rank == 0 else {"only_second": [1, 2]}
            return {**metrics, **own, "tokens": 10 + rank, "train_name": f"rank {rank}"}

    run = trainer(
        data_creator=lambda config: DataLoader(points(1 if dist.get_rank() else 3), 4),
        shard_data=False,
        training_operator_cls=Reporting,
    )
    assert {k: v for k, v in run.train().items() if k.startswith("train_")} == {
        **{"train_loss": 0.25, "train_low": 0, "train_high": 1, "train_final": 0},
        **{"train_only_first": 5, "train_only_second": [1, 2], "train_tokens": 21},
        **{"train_name": "rank 0", "train_samples": 4, "train_batches": 1},
    }


def test_an_own_loop_is_averaged_by_the_samples_that_each_rank_saw(trainer):
    class Mean(TrainingOperator):
        def validate(self, iterator, info):
            return {"mean": torch.cat([inputs for inputs, _ in iterator]).mean()}

    result = trainer(training_operator_cls=Mean, batch_size=3, shard_validation=True).validate()
    assert result["val_mean"] == pytest.approx(points(7, seed=1).tensors[0].mean().item())


@pytest.mark.parametrize(("num_workers", "batch_size"), [(2, 16), (3, 2)])
def test_split_metrics_that_are_no_mean_equal_their_single_process_value(
    trainer, num_workers, batch_size
):
    classification = pytest.importorskip("torchmetrics.classification")
    oracle = pytest.importorskip("sklearn.metrics")
    metrics = {"auroc": classification.MulticlassAUROC, "f1": classification.MulticlassF1Score}
    validation = toys.class_data({})[1]

    class Scoring(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            for metric in self.metrics.values():
                metric.update(self.model(batch[0]).softmax(1), batch[1])
            return super().validate_batch(batch, batch_info)

        def validate(self, iterator, info):
            self.metrics = {name: kind(num_classes=3) for name, kind in metrics.items()}
            result = super().validate(iterator, info)
            return result | {name: metric.compute() for name, metric in self.metrics.items()}

    run = trainer(
        num_workers,
        model_creator=toys.classifier,
        data_creator=lambda config: (toys.class_data({})[0], validation),
        loss_creator=nn.CrossEntropyLoss,
        training_operator_cls=Scoring,
        shard_validation=True,
        batch_size=batch_size,
    )
    run.train()
    result = run.validate()
    inputs, target = validation.tensors
    scores = run.get_model()(inputs).softmax(1).detach()
    assert result["val_auroc"] == pytest.approx(
        oracle.roc_auc_score(target, scores, multi_class="ovr")
    )
    assert result["val_f1"] == pytest.approx(
        oracle.f1_score(target, scores.argmax(1), average="macro")
    )


def test_no_step_waits_for_the_device_to_read_its_loss(trainer):
    class Counting(TrainingOperator):
        def setup(self, config):
            self.reads = []
            torch.Tensor.is_cpu = False  # A CPU's tensor is read at once, which is no wait.
            for name in ("item", "tolist", "__float__", "__bool__", "cpu"):
                original = getattr(torch.Tensor, name)

                def counted(tensor, original=original):
                    self.reads.append(self.global_step)
                    return original(tensor)

                setattr(torch.Tensor, name, counted)

    run = trainer(training_operator_cls=Counting, check=False, **PLAIN)
    run.train()
    assert set(run.apply_all_operators(lambda operator: operator.reads)[0]) == {18}


def test_an_own_loss_keeps_the_accuracy(trainer):
    class Penalised(TrainingOperator):
        def compute_loss(self, batch):
            return self.criterion(-self.model(batch[0]), batch[1]) + 1

    run = trainer(
        model_creator=toys.classifier,
        data_creator=toys.class_data,
        loss_creator=nn.CrossEntropyLoss,
        training_operator_cls=Penalised,
    )
    run.train()
    inputs, target = toys.class_data({})[1].tensors
    right = (run.get_model()(inputs).argmin(1) == target).sum().item()
    assert run.validate()["val_accuracy"] == pytest.approx(right / 23)


class Keywords(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.body = toys.mlp(config)

    def forward(self, x, labels=None):
        logits = self.body(x)
        loss = None if labels is None else nn.functional.mse_loss(logits, labels)
        return types.SimpleNamespace(loss=loss, logits=logits)


@pytest.mark.parametrize("settings", [{}, {"loss_creator": nn.MSELoss}, {"micro_batch_size": 1}])
def test_dict_batches(trainer, settings):
    rows = [{"x": x, "labels": y} for x, y in points(103)]
    run = trainer(model_creator=Keywords, data_creator=lambda config: rows, **PLAIN, **settings)
    run.train()
    assert_close(run, plain_training())


class Gan(TrainingOperator):
    def train_batch(self, batch, batch_info):
        return gan_step(*self.models, *self.optimizers, batch[0])


def gan_step(generator, critic, generator_optimizer, critic_optimizer, real):
    fake = generator(real.flip(1))
    critic_optimizer.zero_grad()
    critic(real).sigmoid().neg().mean().backward()
    critic(fake.detach()).sigmoid().mean().backward()
    critic_optimizer.step()
    critic.requires_grad_(False)
    generator_optimizer.zero_grad()
    critic(fake).sigmoid().neg().mean().backward()
    generator_optimizer.step()
    critic.requires_grad_(True)


def test_two_models_with_their_own_optimizers_and_schedulers(trainer):
    def models(config):
        return toys.mlp({"outputs": 4}), toys.mlp({})

    run = trainer(
        3,
        model_creator=models,
        optimizer_creator=lambda pair, config: [toys.sgd(model, config) for model in pair],
        scheduler_creator=lambda pair, _: [
            lr_scheduler.StepLR(o, 1, g) for o, g in zip(pair, (0.5, 0.1), strict=True)
        ],
        scheduler_step_freq="epoch",
        training_operator_cls=Gan,
        **PLAIN,
    )
    run.train()
    pair = toys.initial(models)
    optimizers = [toys.sgd(model, {}) for model in pair]
    for real, _ in DataLoader(points(103), 6):
        gan_step(*pair, *optimizers, real)
    assert_close(run, pair)
    assert_close(toys.flat(run.get_model()), pair)
    result = run.train(1)
    assert (result["lr"], result["lr_1"]) == pytest.approx((0.025, 0.005))


def test_the_operator_holds_the_bare_model_and_may_copy_it(trainer):
    class Averaging(OwnStep):
        def train_batch(self, batch, batch_info):
            self.average = copy.deepcopy(self.model)
            self.average(batch[0]).sum().backward()
            return super().train_batch(batch, batch_info)

    run = trainer(training_operator_cls=Averaging, **PLAIN)
    run.train()
    assert_close(run, plain_training())
    assert run.apply_all_operators(lambda op: type(op.model)) == [nn.Sequential] * 2


def halving(optimizer, config):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


@pytest.mark.parametrize("operator", [TrainingOperator, OwnLoop])
@pytest.mark.parametrize(
    ("frequency", "steps"), [("batch", 5), ("epoch", 2), ("validation", 3), ("manual", 0)]
)
def test_when_a_scheduler_steps(trainer, frequency, steps, operator):
    run = trainer(
        0,
        scheduler_creator=halving,
        scheduler_step_freq=frequency,
        batch_size=60,
        training_operator_cls=operator,
    )
    run.train(4), run.validate(), run.validate(), run.validate(), run.train(1)
    assert run.apply_all_operators(lambda op: op.scheduler.last_epoch) == [steps]


def test_an_epochs_step_comes_with_its_last_batch_and_lr_is_the_last_steps(trainer):
    stream = {"data_creator": lambda config: toys.Stream(points(8)), "batch_size": 4}
    run = trainer(scheduler_creator=halving, scheduler_step_freq="epoch", **stream)
    assert run.train(2)["lr"] == 0.05
    assert run.apply_all_operators(lambda op: op.optimizer.param_groups[0]["lr"]) == [0.025] * 2


def plateau(optimizer, config):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


def test_a_plateau_scheduler_follows_the_validation_loss(trainer):
    run = trainer(scheduler_creator=plateau)
    loss = run.validate()["val_loss"]
    run.validate()
    assert run.apply_all_operators(lambda op: op.scheduler.best) == [loss, loss]
    assert run.train(1)["lr"] == 0.025


def test_update_scheduler(trainer):
    run = trainer(scheduler_creator=plateau, scheduler_step_freq="manual")
    with pytest.raises(SettingsError, match=r"update_scheduler\(metric\)"):
        run.update_scheduler()
    for metric in (1.0, 0.5, 0.7):
        run.update_scheduler(metric)
    assert run.train(1)["lr"] == 0.025
    with pytest.raises(SettingsError, match="scheduler_step_freq='manual'"):
        trainer(0).update_scheduler()


def test_the_initialization_hook_runs_once_before_the_creators(trainer):
    def hook():
        os.environ["HOOK_RUNS"] = os.getenv("HOOK_RUNS", "") + "x"

    run = trainer(
        initialization_hook=hook,
        model_creator=lambda _: toys.mlp({"width": len(os.environ["HOOK_RUNS"])}),
    )
    run.train(1)
    assert run.apply_all_operators(lambda op: op.model[0].out_features) == [1, 1]


def test_a_local_replica_leaves_the_callers_generators_and_environment_alone(trainer):
    state, environment = torch.get_rng_state(), dict(os.environ)
    run = trainer(0, config={"dropout": 0.5})
    run.train(), run.get_model()
    assert run.apply_all_workers(os.getpid) == [os.getpid()]
    assert torch.equal(torch.get_rng_state(), state)
    assert dict(os.environ) == environment
    run.shutdown()
    assert not dist.is_initialized()


def test_ranks_draw_their_own_dropout_masks(trainer):
    class Drawing(TrainingOperator):
        reductions = {"low": "min", "high": "max"}

        def train_batch(self, batch, batch_info):
            return dict.fromkeys(self.reductions, torch.rand(()))

    result = trainer(training_operator_cls=Drawing).train(1)
    assert result["train_low"] < result["train_high"]


def operator_with(**hooks):
    return {"training_operator_cls": type("Mine", (TrainingOperator,), hooks)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_creator": lambda _: None}, "model_creator returned None. Expected a torch.nn"),
        ({"model_creator": lambda _: nn.LazyLinear(1)}, "lazy layers"),
        (
            {"model_creator": lambda _: toys.mlp({"width": 2 + dist.get_rank()})},
            r"\(2, 4\).*rank 1.*\(3, 4\)",
        ),
        ({"model_creator": lambda _: [toys.mlp({})] * 2, "optimizer_creator": None}, "self.models"),
        (
            {"optimizer_creator": lambda model, _: model},
            "returned a Sequential. Expected an optimizer",
        ),
        ({"optimizer_creator": lambda _, config: toys.sgd(toys.mlp({}), config)}, "in no model"),
        ({"loss_creator": lambda config: 3}, "loss_creator returned a int"),
        ({"scheduler_creator": lambda o, _: o}, "scheduler_creator returned a SGD"),
        ({"scheduler_creator": halving}, "scheduler_step_freq is missing"),
        ({"scheduler_creator": plateau, "data_creator": lambda _: points(4)}, "no validation data"),
        (
            {"scheduler_creator": lambda o, _: lr_scheduler.ReduceLROnPlateau(o, "max")},
            "mode='min'",
        ),
        ({"data_creator": lambda _: list(torch.ones(4, 4))}, "a Tensor.*override compute_loss"),
        ({"data_creator": toys.class_data}, "integers.*loss_creator"),
        (
            {"data_creator": lambda _: TensorDataset(torch.ones(4, 4), torch.ones(4))},
            "Broadcasting",
        ),
        ({"loss_creator": lambda _: nn.MSELoss(reduction="none")}, "one number"),
        (operator_with(train_batch=lambda *_: 1.0), "returned a float. Expected a dict"),
        (operator_with(loss_weight=lambda *_: -1), "loss_weight returned -1"),
        (operator_with(reductions={"a": "median"}), "'median'"),
        ({"training_operator_cls": OwnStep, "micro_batch_size": 2}, "has no effect"),
        ({"training_operator_cls": OwnStep, "precision": "fp16"}, "self.scaler"),
        (
            {"scheduler_creator": halving, "scheduler_step_freq": "batch"}
            | operator_with(train_batch=lambda self, *_: self.scheduler.step()),
            "stepped for you",
        ),
    ],
)
def test_what_cannot_work_says_what_was_expected(trainer, settings, message):
    with pytest.raises(SettingsError, match=message) as raised:
        trainer(**settings).train()
    assert isinstance(raised.value, ReplicaError)


def test_an_error_outside_training_loses_nothing(trainer):
    run = trainer(**PLAIN)
    run.train(5)
    with pytest.raises(ReplicaError, match="ZeroDivisionError"):
        run.apply_all_operators(lambda op: dist.barrier() if op.world_rank else 1 / 0)
    run.train()
    assert_close(weights(run), plain_training())


def test_the_length_of_a_validation_iterator_is_what_it_yields(trainer):
    class ByLength(TrainingOperator):
        def validate(self, iterator, info):
            return {"one": sum(1 for _ in iterator) / len(iterator)}

    assert trainer(training_operator_cls=ByLength, batch_size=6).validate()["val_one"] == 1


def test_arrays_are_reduced_as_declared_and_none_is_no_value(trainer):
    class Counting(TrainingOperator):
        reductions = {"classes": "sum"}

        def validate_batch(self, batch, batch_info):
            return {
                "classes": batch[1].bincount(minlength=3),
                "late": batch_info["batch_idx"] or None,
            }

    result = trainer(
        training_operator_cls=Counting, data_creator=toys.class_data, batch_size=8
    ).validate()
    assert result["val_classes"] == toys.class_data({})[1].tensors[1].bincount().tolist()
    assert result["val_late"] == pytest.approx((8 * 1 + 7 * 2) / 15)


def test_a_frozen_teacher_stays_in_eval_mode(trainer):
    class Distilling(TrainingOperator):
        def compute_loss(self, batch):
            assert [model.training for model in self.models] == [True, False]
            return self.criterion(*(model(batch[0]) for model in self.models))

    run = trainer(
        model_creator=lambda c: (
            toys.mlp(c).eval(),
            toys.batch_norm_mlp(c).eval().requires_grad_(False),
        ),
        optimizer_creator=None,
        training_operator_cls=Distilling,
    )
    run.train()
    assert run.get_model()[1][1].num_batches_tracked == 0


def test_no_accuracy_is_guessed_where_the_classes_could_be_either_dimension(trainer):
    tokens = torch.arange(9).view(3, 3) % 3
    run = trainer(
        0,
        model_creator=lambda _: nn.Embedding(3, 3),
        data_creator=lambda _: (TensorDataset(tokens, tokens),) * 2,
        loss_creator=lambda _: (
            lambda output, target: nn.functional.cross_entropy(output.mT, target)
        ),
    )
    assert "val_accuracy" not in run.validate()


def test_a_scripts_operator_may_name_any_module_of_torch(trainer):
    class Naming(TrainingOperator):
        def setup(self, config):
            # The pickler takes `config` here for the module torch.distributed.config.
            self.config["seen"] = torch.distributed.get_rank(), torch.backends.cudnn.benchmark

    seen = trainer(training_operator_cls=Naming).apply_all_operators(lambda op: op.config["seen"])
    assert seen == [(0, False), (1, False)]
