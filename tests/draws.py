"""Random trainings, and the three promises checked on each. The oracle is a plain loop."""

import copy
import functools
import itertools
import warnings

import torch
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests import parts, toys
from tests.quick_trainer import QuickTrainer, begin
from tune_sgd import ReplicaError, SettingsError, TrainingOperator

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(4, 3))


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5))
    return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(5, 3))


def sum_over_a_constant():
    # The graph cannot tell 16 from a multiple of a part's length. A replica warns then, and as an
    # error its warning reaches the checker.
    warnings.filterwarnings("error", "The loss is a sum over a part")
    return lambda s, t: functional.cross_entropy(s, t, reduction="sum") / 16


MODELS = {
    "mlp": lambda: toys.classifier({}),
    "tied": tied,
    "frozen": frozen_backbone,
    "layer norm": lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)),
    "growing": parts.Remembering,
    "dropout": lambda: toys.classifier({"dropout": 0.3}),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)),
}
LOSSES = {
    "plain": nn.CrossEntropyLoss,
    "smoothed": lambda: nn.CrossEntropyLoss(label_smoothing=0.1),
    "weighted": lambda: nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "ignoring": lambda: nn.CrossEntropyLoss(ignore_index=2),
    "partial": lambda: functools.partial(functional.cross_entropy, weight=CLASS_WEIGHTS),
    "hidden weights": lambda: lambda s, t: functional.cross_entropy(s, t, CLASS_WEIGHTS),
    "sum over length": lambda: (
        lambda s, t: functional.cross_entropy(s, t, reduction="sum") / len(t)
    ),
    "sum": sum_over_a_constant,
    "temperature": parts.Temperature,
    "annealed": parts.Annealed,
}
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.05, 0.9, weight_decay=0.01),
    "adamw": lambda p: optim.AdamW(
        [{"params": p[:1], "lr": 0.003}, {"params": p[1:]}], 0.01, eps=1e-4
    ),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, momentum=0.5, centered=True, eps=1e-4),
    "adagrad": lambda p: optim.Adagrad(p, 0.05, eps=1e-4),
    "nested": lambda p: parts.Nested(p, 0.05, 0.9),
    "lookahead": lambda p: parts.Lookahead(p, 0.01),
}
SCHEDULERS = {
    "none": lambda o: None,
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.7),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1, (n + 1) / 4)),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, 40, cycle_momentum=False),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.3, total_iters=2), lr_scheduler.ExponentialLR(o, 0.9)], [2]
    ),
    "holding": parts.WarmUpThen,
}
DATA = {
    "tensors": lambda data, size: DataLoader(data, size),
    "list": lambda data, size: DataLoader(list(data), size),
    "drop last": lambda data, size: DataLoader(data, size, drop_last=True),
    "stream": lambda data, size: DataLoader(toys.Stream(data), size),
    "whole batches": lambda data, size: DataLoader(list(DataLoader(data, size)), None),
}


class OwnLoss(TrainingOperator):
    def compute_loss(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])


class OwnStep(TrainingOperator):
    every = 1

    def train_batch(self, batch, batch_info):
        (loss := self.compute_loss(batch)).backward()
        if (self.global_step + 1) % self.every == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss}


class Accumulating(OwnStep):
    every = 3


class Closure(TrainingOperator):
    def train_epoch(self, iterator, info):
        def closure(batch):
            self.optimizer.zero_grad()
            self.compute_loss(batch).backward()

        for batch in iterator:
            self.optimizer.step(functools.partial(closure, batch))


OPERATORS = {
    kind.__name__: kind for kind in (TrainingOperator, OwnLoss, OwnStep, Accumulating, Closure)
}


@st.composite
def draws(draw):
    def one_of(choices):
        return draw(st.sampled_from(list(choices)))

    tables = MODELS, LOSSES, OPTIMIZERS, SCHEDULERS, DATA, OPERATORS
    names = "model", "loss", "optimizer", "scheduler", "data", "operator"
    d = dict(zip(names, map(one_of, tables), strict=True))
    is_managed = d["operator"] in ("TrainingOperator", "OwnLoss")
    counts_calls = d["model"] in ("growing", "batch norm") or d["loss"] == "annealed"
    may_shard = is_managed and d["optimizer"] not in ("nested", "lookahead")
    batch = draw(st.integers(2, 9))
    count = draw(st.integers(batch, 30))
    return d | {
        "batch": batch,
        # BatchNorm cannot train on a last batch of one sample.
        "count": count + (d["model"] == "batch norm" and count % batch == 1),
        "frequency": one_of(["batch", "update", "epoch"]),
        "num_workers": one_of([2, 3, 0]),
        "backend": one_of(["auto", "gloo"]),
        "strategy": one_of(["ddp", "ps"] if may_shard else ["ddp"]),
        "grad_shard_bytes": one_of([None, 64]),
        "micro_batch_size": one_of([None, 2] if is_managed and not counts_calls else [None]),
        "max_grad_norm": one_of([None, 0.3]),
        "save_at": draw(st.integers(0, 8)),
        "then": draw(st.integers(1, 6)),
        "validates": draw(st.booleans()),
    }


def loaders(d):
    def one(count, seed, ignores=True):
        inputs, target = toys.points(count, seed, classes=3).tensors
        # No batch is wholly ignored, whose loss would be NaN in plain PyTorch too.
        target[:: d["batch"]] = 0
        if d["loss"] == "ignoring" and not ignores:
            # Validation has no graph to show an undeclared loss_weight: see docs/data.rst.
            target[target == 2] = 1
        return DATA[d["data"]](TensorDataset(inputs.double(), target), d["batch"])

    return one(d["count"], 0), one(11, 1, ignores=d["operator"] != "OwnLoss")


def loss_and_optimizer(d, model):
    criterion = LOSSES[d["loss"]]()
    own = list(criterion.double().parameters()) if isinstance(criterion, nn.Module) else []
    return criterion, OPTIMIZERS[d["optimizer"]]([*model.parameters(), *own])


def settings_of(d):
    passed = (
        "num_workers",
        "backend",
        "strategy",
        "grad_shard_bytes",
        "micro_batch_size",
        "max_grad_norm",
    )
    return {name: d[name] for name in passed} | {
        "model_creator": lambda _: MODELS[d["model"]]().double(),
        "data_creator": lambda _: loaders(d),
        "optimizer_creator": lambda model, _: loss_and_optimizer(d, model),
        "scheduler_creator": lambda optimizer, _: SCHEDULERS[d["scheduler"]](optimizer),
        "scheduler_step_freq": d["frequency"],
        "training_operator_cls": OPERATORS[d["operator"]],
        "seed": 7,
        "timeout_s": 60,
    }


def plain_loop(d):
    torch.manual_seed(7)
    model = MODELS[d["model"]]().double()
    criterion, optimizer = loss_and_optimizer(d, model)
    scheduler = SCHEDULERS[d["scheduler"]](optimizer)
    batches = list(loaders(d)[0])
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    for step, (inputs, target) in zip(
        range(1, d["save_at"] + d["then"] + 1), itertools.cycle(batches)
    ):
        criterion(model(inputs), target).backward()
        if updates := step % getattr(OPERATORS[d["operator"]], "every", 1) == 0:
            if d["max_grad_norm"]:
                nn.utils.clip_grad_norm_(trained, d["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
        due = {"batch": True, "update": updates, "epoch": step % len(batches) == 0}
        if scheduler and due[d["frequency"]]:
            scheduler.step()
    return toys.flat(model)


class Checker:
    """Keeps a pool of each size warm through all the draws."""

    def __init__(self):
        self.pools = {}
        self.checked = self.refused = self.warned = 0

    def check(self, d):
        settings = settings_of(d)
        try:
            with QuickTrainer(**settings) as cold:
                self._first_part(cold, d)
                state = copy.deepcopy(cold.state_dict())
                expected = self._second_part(cold, d)
        except SettingsError as error:
            self._check_refusal(d, str(error))
            return
        except (UserWarning, ReplicaError) as error:
            if d["loss"] != "sum" or "divided by 16" not in str(error):
                raise
            self.warned += 1
            return
        # Gloo's sums over three ranks depend on how DDP has laid out its buckets.
        tolerance = 1e-9 if (d["backend"], d["num_workers"]) == ("gloo", 3) else 0
        warm = self._warm(settings)
        self._first_part(warm, d)
        _assert_same(self._second_part(warm, d), expected, 0, "warm differs from cold")
        warm.load_state_dict(state)
        _assert_same(self._second_part(warm, d), expected, tolerance, "a restore in place differs")
        begin(warm, **settings).load_state_dict(state)
        _assert_same(
            self._second_part(warm, d), expected, tolerance, "resumed differs from unbroken"
        )
        if d["model"] != "dropout":
            toys.assert_close(expected[0], plain_loop(d), 1e-6)
        self.checked += 1

    def close(self):
        for pool in self.pools.values():
            pool.shutdown()

    def _check_refusal(self, d, message):
        """Only a loss whose weights cannot be known may be refused, and only where it is split."""
        weighs = d["loss"] in ("weighted", "ignoring", "partial") and d["operator"] == "OwnLoss"
        assert weighs or d["loss"] in ("hidden weights", "sum"), message
        assert d["num_workers"] or d["micro_batch_size"], message
        assert "loss_weight" in message or "reduction='mean'" in message, message
        self.refused += 1

    def _warm(self, settings):
        pool = self.pools.get(settings["num_workers"])
        if pool is None or pool._session.is_closed:
            pool = self.pools[settings["num_workers"]] = QuickTrainer(**settings)
        return begin(pool, **settings)

    def _first_part(self, run, d):
        if d["save_at"]:
            run.train(d["save_at"])
        if d["validates"]:
            run.validate()

    def _second_part(self, run, d):
        scores = toys.scores(run.train(d["then"]) | run.validate())
        return toys.weights(run), scores


def _assert_same(found, expected, tolerance, message):
    options = {"rtol": 0, "atol": tolerance, "msg": lambda text: f"{message}: {text}"}
    torch.testing.assert_close(found, expected, **options)
