import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.data import DataLoader

from tests import toys
from tests.operator.test_exactness import OwnStep
from tests.strategies.test_steps import Routed, frozen_start
from tests.toys import PLAIN, assert_close, plain_training, weights
from tune_sgd import SettingsError
from tune_sgd.strategies.shards import split_into_rounds

PS = {"strategy": "ps", **PLAIN}


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(2, 4), st.integers(1, 30))
def test_each_element_is_dealt_once_in_shards_of_bounded_size(sizes, ranks, most):
    rounds = split_into_rounds(dict(enumerate(sizes)), ranks, most)
    parts = [part for round_ in rounds for shard in round_ for part in shard]
    dealt = [(part.parameter, index) for part in parts for index in range(part.start, part.stop)]
    assert dealt == [(number, index) for number, size in enumerate(sizes) for index in range(size)]
    for round_ in rounds:
        lengths = [sum(part.stop - part.start for part in shard) for shard in round_]
        assert len(lengths) == ranks
        assert 0 < max(lengths) == lengths[0] <= most


def in_groups(kind, **options):
    def creator(model, config):
        first = {"params": model[0].parameters(), "lr": 0.003}
        return kind([first, {"params": model[3].parameters()}], config.get("lr", 0.01), **options)

    return creator


def cosine(optimizer, config):
    return optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)


@pytest.mark.parametrize(
    ("optimizer_creator", "num_workers", "backend", "grad_shard_bytes"),
    [
        (in_groups(optim.SGD, momentum=0.9, nesterov=True), 2, "shm", None),
        (in_groups(optim.Adam, amsgrad=True), 3, "shm", 20),
        (in_groups(optim.AdamW, weight_decay=0.1), 4, "gloo", 12),
        (in_groups(optim.AdamW, fused=True), 2, "gloo", None),
        *[
            (in_groups(kind), 2, "shm", 40)
            for kind in (
                optim.Adamax,
                optim.NAdam,
                optim.RAdam,
                optim.Adagrad,
                optim.RMSprop,
                optim.Rprop,
                optim.ASGD,
            )
        ],
        (in_groups(optim.Adadelta, eps=1e-2), 2, "shm", 40),
    ],
)
def test_it_learns_what_plain_pytorch_does_and_shares_the_checkpoint(
    trainer, optimizer_creator, num_workers, backend, grad_shard_bytes
):
    shared = {
        "optimizer_creator": optimizer_creator,
        "scheduler_creator": cosine,
        "max_grad_norm": 0.7,
    }
    settings = {**shared, **PLAIN, "scheduler_step_freq": "batch"}
    server = trainer(
        num_workers, strategy="ps", backend=backend, grad_shard_bytes=grad_shard_bytes, **settings
    )
    alone = trainer(0, **settings)
    server.train(9)
    alone.load_state_dict(server.state_dict())
    alone.train(12)
    server.load_state_dict(alone.state_dict())
    server.train()
    assert_close(server, plain_training(epochs=2, **shared))


def test_a_resume_is_bit_for_bit_and_a_mutation_takes_effect(trainer):
    adam = {"optimizer_creator": in_groups(optim.Adam)}
    whole, resumed = trainer(3, **adam, **PS), trainer(3, **adam, **PS)
    mutants = [trainer(2, config={"lr": 0.1}, strategy=s, **adam, **PLAIN) for s in ("ps", "ddp")]
    whole.train(5)
    for run in (resumed, *mutants):
        run.load_state_dict(whole.state_dict())
        run.train()
    whole.train()
    assert_close(resumed, weights(whole), tolerance=0)
    assert_close(mutants[0], weights(mutants[1]))
    assert (weights(mutants[0]) - weights(whole)).abs().max() > 0.01


@pytest.mark.parametrize("num_workers", [2, 4])
def test_each_rank_holds_its_share_of_the_optimizers_state(trainer, num_workers):
    run = trainer(num_workers, optimizer_creator=in_groups(optim.Adam), config={"width": 100}, **PS)
    run.train(1)
    run.state_dict()
    held = run.apply_all_operators(
        lambda op: sum(s["exp_avg"].numel() for s in op.optimizer.state.values())
    )
    assert sum(held) == 601
    assert max(held) <= 601 / num_workers + 1


def convolution(config):
    model = nn.Sequential(
        nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten(), nn.Linear(3, 1)
    )
    return model.to(memory_format=torch.channels_last)


class TwoTypes(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.body, self.gain = toys.mlp(config), nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, inputs):
        return self.body(inputs) * self.gain.float()


@pytest.mark.parametrize(
    ("model_creator", "settings"),
    [
        (convolution, {"grad_shard_bytes": 8}),
        (TwoTypes, {"micro_batch_size": 1}),
        (Routed, {"find_unused_parameters": True}),
        (frozen_start, {}),
    ],
)
def test_models_of_every_kind(trainer, model_creator, settings):
    shared = {"model_creator": model_creator, "config": {"weight_decay": 0.1}}
    run = trainer(3, **shared, **settings, **PS)
    run.train(7)
    run.load_state_dict(run.state_dict())
    run.train()
    assert_close(run, plain_training(**shared))


def test_it_follows_parameters_that_thaw_move_or_change_groups(trainer):
    def change(operator):
        operator.model.requires_grad_(True)

    def move(operator):
        operator.model[3].weight.data = operator.model[3].weight.data.clone()

    def drop(operator):
        operator.optimizer.param_groups[0]["params"].pop()

    def regroup(operator):
        operator.optimizer.add_param_group({"params": [operator.model[3].bias], "lr": 0.2})

    runs = [trainer(model_creator=frozen_start, strategy=s, **PLAIN) for s in ("ps", "ddp")]
    for run in runs:
        for action in (change, move, drop, regroup):
            run.train(5)
            run.apply_all_operators(action)
        run.train()
    assert_close(runs[0], weights(runs[1]))


def test_fp16_skips_the_steps_that_ddp_skips(trainer):
    runs = [
        trainer(precision="fp16", max_grad_norm=1.0, strategy=s, **PLAIN) for s in ("ps", "ddp")
    ]
    for run in runs:
        run.train()
    server, ddp = (run.state_dict()["scaler"] for run in runs)
    assert server == ddp
    assert server["scale"] < 2**16
    assert_close(runs[0], weights(runs[1]), tolerance=1e-3)


class Custom(optim.SGD):
    pass


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (
            {"optimizer_creator": lambda m, _: optim.Adafactor(m.parameters())},
            "optimizer Adafactor",
        ),
        ({"optimizer_creator": lambda m, _: Custom(m.parameters())}, "optimizer Custom"),
        ({"optimizer_creator": lambda m, c: [toys.sgd(m, c), toys.sgd(m, c)]}, "two optimizers"),
        ({"training_operator_cls": OwnStep}, "OwnStep, which calls optimizer.step"),
        (
            {
                "model_creator": lambda _: nn.Embedding(5, 1, sparse=True),
                "data_creator": lambda _: DataLoader([(1, torch.ones(1))] * 4),
            },
            "sparse gradients",
        ),
    ],
)
def test_what_it_cannot_serve_exactly_is_refused_by_name(trainer, settings, name):
    with pytest.raises(SettingsError, match=f"strategy='ps' cannot serve .*{name}.*'ddp'"):
        trainer(strategy="ps", **settings).train()
