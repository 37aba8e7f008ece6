"""Training functions as users write them, and the plain process that they are compared with."""

import contextlib
import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests import toys


class Untouched:
    """In a trial's place, it leaves the script a plain PyTorch one. It uses nothing of tune_sgd."""

    world_rank, world_size, device = 0, 1, torch.device("cpu")

    def __init__(self):
        self.state, self.reports, self.modules = {}, [], []

    def prepare(self, *objects):
        self.modules += [each for each in objects if isinstance(each, nn.Module)]
        return objects[0] if len(objects) == 1 else objects

    def steps(self, n, loader=None):
        cycled = itertools.chain.from_iterable(itertools.repeat(loader))
        return range(n) if loader is None else zip(range(n), cycled, strict=False)

    def report(self, **metrics):
        self.reports.append({k: v.item() if torch.is_tensor(v) else v for k, v in metrics.items()})
        return metrics

    epochs = range
    no_sync = contextlib.nullcontext
    prepare_eval = prepare_inference = gather = loss_weight = staticmethod(lambda value: value)


def untouched(train, **config):
    torch.manual_seed(7)
    train(config, trial := Untouched())
    return trial


def loaders(config, trial):
    """On three ranks the batches are uneven, and the last leaves one rank without a sample."""
    random = config.get("random", False)
    train = DataLoader(toys.points(42, classes=3), config.get("batch_size", 8), shuffle=random)
    return trial.prepare(train), trial.prepare_eval(DataLoader(toys.points(23, 1, classes=3), 5))


def classifier(config):
    model = toys.classifier({"dropout": 0.2} | config if config.get("random") else config)
    return model.insert(1, nn.BatchNorm1d(8)) if config.get("random") else model


@torch.no_grad()
def evaluate(model, loader, prefix="val"):
    model.eval()
    loss = correct = 0
    for inputs, target in loader:
        output = model(inputs)
        loss += functional.cross_entropy(output, target, reduction="sum").item()
        correct += (output.argmax(1) == target).sum().item()
    model.train()
    size = len(loader.dataset)
    return {f"{prefix}_loss": loss / size, f"{prefix}_accuracy": correct / size}


def parts(config, trial):
    model = classifier(config)
    return *trial.prepare(model, toys.sgd(model, config)), *loaders(config, trial)


def one_epoch(model, optimizer, loader):
    for inputs, target in loader:
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()


def ordinary(config, trial):
    model, optimizer, loader, validation = parts(config, trial)
    scheduler = trial.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4))
    for _ in trial.epochs(config.get("epochs", 4)):
        one_epoch(model, optimizer, loader)
        trial.report(**evaluate(model, validation))
        scheduler.step()


def accumulating(config, trial):
    """With clipping, a scaler and a moving average. Gradients are pending at an epoch's end."""
    model, optimizer, loader, validation = parts(config, trial)
    averaged = torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=averaged)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    trial.prepare(average, scaler)
    trial.state["batches"] = 0
    for _ in trial.epochs(4):
        for inputs, target in loader:
            trial.state["batches"] += 1
            is_last = trial.state["batches"] % 4 == 0
            with contextlib.nullcontext() if is_last or config.get("syncs") else trial.no_sync():
                scaler.scale(functional.cross_entropy(model(inputs), target) / 4).backward()
            if is_last:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=False)
                average.update_parameters(model)
        trial.report(**evaluate(average, validation), scale=scaler.get_scale())


def accumulating_in_sync(config, trial):
    accumulating(config | {"syncs": True}, trial)


def gan(config, trial):
    generator, critic = (
        classifier(config),
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)),
    )
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (generator, critic)]
    trial.prepare(generator, critic, *optimizers)
    loader, _ = loaders(config, trial)
    for _ in trial.epochs(3):
        for inputs, target in loader:
            fake = generator(inputs + torch.randn_like(inputs) * config.get("random", 0))
            critic.zero_grad()
            functional.softplus(-critic(functional.one_hot(target, 3).float())).mean().backward()
            functional.softplus(critic(fake.detach())).mean().backward()
            optimizers[1].step()
            generator.zero_grad()
            (loss := functional.softplus(-critic(fake)).mean()).backward()
            optimizers[0].step()
        trial.report(train_generator=loss.item())


def in_steps(config, trial):
    """A padded language model with a sparse embedding, under warm-up."""
    tokens = torch.randint(0, 6, (26, 5), generator=torch.Generator().manual_seed(0))
    targets = torch.where(torch.arange(5) < torch.arange(26)[:, None] % 6, tokens.roll(1), -100)
    dropout = nn.Dropout(0.2 * config.get("random", 0))
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), dropout, nn.Linear(4, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
    loader = DataLoader(TensorDataset(tokens, targets), 4, shuffle=config.get("random", False))
    *_, loader = trial.prepare(model, optimizer, scheduler, loader)
    for step, (inputs, target) in trial.steps(12, loader):
        (loss := functional.cross_entropy(model(inputs).transpose(1, 2), target)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 3 == 2:
            trial.report(train_loss=loss)


def drawing_by_hand(config, trial):
    """Two batches a step, from a generator that cycles the loader."""
    model, optimizer, loader, validation = parts(config, trial)
    batches = (batch for _ in itertools.count() for batch in loader)
    for step in trial.steps(10):
        optimizer.zero_grad()
        for inputs, target in itertools.islice(batches, 2):
            functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        if step % 2:
            trial.report(**evaluate(model, validation))


def unfreezing(config, trial):
    """With a plateau scheduler, early stopping, and a test score after the loop."""
    model = classifier(config)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[1:].parameters(), config.get("lr", 0.3), momentum=0.9)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
    trial.prepare(model, optimizer, plateau)
    loader, validation = loaders(config, trial)
    test = trial.prepare_eval(DataLoader(toys.points(17, 2, classes=3), 4))
    losses = trial.state.setdefault("losses", [])
    for epoch in trial.epochs(50):
        if epoch == 1:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
            plateau.min_lrs.append(0)
        one_epoch(model, optimizer, loader)
        own = evaluate(model, validation)
        losses.append(trial.report(**own)["val_loss"])
        plateau.step(own["val_loss"])
        if len(losses) > 3 and losses[-1] > 0.95 * losses[-2]:
            break
    trial.report(**evaluate(model, test, "test"))


def reporting_inside_epochs(config, trial):
    """The top of its epochs does what must not be done twice."""
    model, optimizer, loader, validation = parts(config, trial)
    scheduler = trial.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    trial.state.update(epochs=0, batches=0)
    for epoch in trial.epochs(3):
        trial.state["epochs"] += 1
        assert trial.state["epochs"] == epoch + 1
        if epoch:
            scheduler.step()
        for inputs, target in loader:
            one_epoch(model, optimizer, [(inputs, target)])
            trial.state["batches"] += 1
            if trial.state["batches"] % 2 == 0:
                trial.report(**evaluate(model, validation))


def by_hand(config, trial):
    """No optimizer, a summed loss, a branch that some ranks skip, and a break out of the loader."""
    model = trial.prepare(nn.ModuleList([classifier(config), nn.Linear(4, 3)]))
    loader, validation = loaders(config, trial)
    for _ in trial.epochs(2):
        next(iter(loader))
        for number, (inputs, target) in enumerate(loader):
            output, is_rare = model[0](inputs), inputs[:, :1] > 1.5
            output = output + model[1](inputs) * is_rare if is_rare.any() else output
            trial.loss_weight("sum")
            functional.cross_entropy(output, target, reduction="sum").backward()
            for parameter in (each for each in model.parameters() if each.grad is not None):
                parameter.data -= 0.05 * parameter.grad
            model.zero_grad()
            if number == 3:
                break
        trial.report(**evaluate(model[0], validation))


def with_closure(config, trial):
    """L-BFGS on a masked loss, with a parameter that is in no module."""
    model, scale = classifier(config), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.LBFGS([*model.parameters(), scale], 0.1, max_iter=2, history_size=2)
    trial.prepare(model, optimizer)
    loader, validation = loaders(config, trial)
    for _ in trial.epochs(2):
        for inputs, target in itertools.islice(loader, 2):

            def closure(inputs=inputs, target=target):
                optimizer.zero_grad()
                each = functional.cross_entropy(model(inputs) * scale, target, reduction="none")
                trial.loss_weight((mask := 1 + inputs[:, 0].abs()).sum())
                (loss := (each * mask).sum() / mask.sum()).backward()
                return loss

            optimizer.step(closure)
        trial.report(**evaluate(model, validation), scale=scale)


ALL = [
    *(ordinary, accumulating, accumulating_in_sync, gan, in_steps, drawing_by_hand),
    *(unfreezing, reporting_inside_epochs, by_hand, with_closure),
]
