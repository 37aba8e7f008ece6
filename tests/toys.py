"""Small models and data, and the plain PyTorch loop that results are compared with."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

IN_ORDER = {"shuffle": False}


def points(count, seed=0, classes=None):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    if classes:
        return TensorDataset(inputs, inputs[:, :classes].argmax(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())


def regression_data(config):
    return points(103), points(7, seed=1)


def class_data(config):
    return points(103, classes=3), points(23, seed=1, classes=3)


def mlp(config):
    width = config.get("width", 8)
    return nn.Sequential(
        nn.Linear(4, width),
        nn.Tanh(),
        nn.Dropout(config.get("dropout", 0.0)),
        nn.Linear(width, config.get("outputs", 1)),
    )


def classifier(config):
    return mlp({**config, "outputs": 3})


def batch_norm_mlp(config):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def sgd(model, config):
    return torch.optim.SGD(
        model.parameters(),
        lr=config.get("lr", 0.05),
        momentum=config.get("momentum", 0.9),
        weight_decay=config.get("weight_decay", 0.0),
    )


REGRESSION = {
    "model_creator": mlp,
    "data_creator": regression_data,
    "optimizer_creator": sgd,
    "seed": 7,
    "timeout_s": 60,
}
#: The same, with the batches that `plain_training` makes by default.
PLAIN = {"batch_size": 6, "dataloader_config": IN_ORDER}
#: With this even a toy goes through DDP's buckets, as a large model does.
BUCKETS = {"grad_shard_bytes": 16}


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.samples = dataset

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def initial(model_creator=mlp, config=None, seed=7):
    torch.manual_seed(seed)
    return model_creator(config or {})


def plain_training(
    batches=None,
    epochs=1,
    model_creator=mlp,
    optimizer_creator=sgd,
    criterion=nn.functional.mse_loss,
    config=None,
    max_grad_norm=None,
    scheduler_creator=None,
):
    """The oracle. It uses nothing from tune_sgd. A scheduler steps after each batch."""
    model = initial(model_creator, config)
    start = flat(model)
    optimizer = optimizer_creator(model, config or {})
    scheduler = scheduler_creator and scheduler_creator(optimizer, config or {})
    for _ in range(epochs):
        for inputs, target in batches or DataLoader(points(103), batch_size=6):
            optimizer.zero_grad()
            criterion(model(inputs), target).backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
            if scheduler:
                scheduler.step()
    assert (flat(model) - start).abs().max() > 1e-3, "the oracle learned nothing"
    return model


def flat(models):
    models = models if isinstance(models, list | tuple) else [models]
    return flat_states(model.state_dict() for model in models)


def flat_states(states):
    values = [value for state in states for value in state.values()]
    # In place of a frozen part that it leaves out, a checkpoint may have a checksum.
    values = [value for value in values if not isinstance(value, dict)]
    values = [torch.view_as_real(value) if value.is_complex() else value for value in values]
    return torch.cat([value.detach().cpu().double().flatten() for value in values])


def weights(trainer):
    """The weights and buffers, having checked that every rank has exactly the same."""
    first, *others = trainer.apply_all_operators(lambda operator: flat(operator.models))
    for other in others:
        assert torch.equal(first, other)
    return first


def assert_close(got, model, tolerance=1e-5):
    got = got if isinstance(got, torch.Tensor) else weights(got)
    expected = model if isinstance(model, torch.Tensor) else flat(model)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


def scores(result):
    """A result without what depends on the clock or the pool."""
    return {
        key: value
        for key, value in result.items()
        if key.startswith(("train_", "val_", "lr")) or key in ("epoch", "global_step")
    }
