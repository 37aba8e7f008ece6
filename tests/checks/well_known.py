"""Good loops of well-known kinds, written as their authors would. The check must refuse none."""

import copy
import math
import random
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset


def pictures(count, seed):
    draws = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=draws)
    return torch.rand(count, 3, 8, 8, generator=draws) * (1 + labels.view(-1, 1, 1, 1)) / 4, labels


class Augmented(Dataset):
    def __init__(self, count, seed, views=1):
        self.images, self.labels = pictures(count, seed)
        self.views = views

    def __len__(self):
        return len(self.labels)

    def view(self, image):
        image = image.flip(-1) if random.random() < 0.5 else image
        top, left = torch.randint(3, (2,))
        return F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8] + np.random.normal(
            0, 0.05
        )

    def __getitem__(self, index):
        return *(self.view(self.images[index]) for _ in range(self.views)), self.labels[index]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        self.body = nn.Sequential(*layers, *copy.deepcopy(layers[:2]))

    def forward(self, x):
        kept = 1
        if self.training:  # Stochastic depth.
            kept = torch.rand(len(x), 1, 1, 1).lt(0.8) / 0.8
        return F.relu(x + kept * self.body(x))


def small_resnet(outputs):
    stem = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, outputs)]
    return nn.Sequential(*stem, Residual(8), Residual(8), *head)


def resnet(config, trial):
    model = small_resnet(4)
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9, nesterov=True)
    loader = DataLoader(Augmented(300, 0), 40, shuffle=True, num_workers=1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3 * len(loader))
    model, optimizer, scheduler, loader = trial.prepare(model, optimizer, scheduler, loader)
    validation = trial.prepare_eval(DataLoader(TensorDataset(*pictures(100, 1)), 20))
    for _ in trial.epochs(3):
        start, hits, seen = time.time(), 0, 0
        model.train()
        for x, y in loader:
            share = np.random.beta(2, 2)
            out = model(share * x + (1 - share) * x.roll(1, 0))
            losses = [F.cross_entropy(out, each, label_smoothing=0.1) for each in (y, y.roll(1))]
            optimizer.zero_grad()
            (share * losses[0] + (1 - share) * losses[1]).backward()
            optimizer.step()
            scheduler.step()
            hits += (out.argmax(1) == y).sum().item()
            seen += len(y)
        model.eval()
        with torch.no_grad():
            right = sum((model(x).argmax(1) == y).sum().item() for x, y in validation)
        trial.report(val_accuracy=right / 100, train_accuracy=hits / seen, took=time.time() - start)


def sentences(count, seed):
    draws = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 14, (count,), generator=draws).tolist()
    return [torch.randint(1, 20, (length,), generator=draws) for length in lengths]


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 20)

    def forward(self, tokens):
        inputs = tokens[:, :-1]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1])
        hidden = checkpoint(self.block, self.embedding(inputs), mask, use_reentrant=False)
        logits = self.head(hidden).transpose(1, 2)
        return F.cross_entropy(logits, tokens[:, 1:], ignore_index=0)


def language_model(config, trial):
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    loader = DataLoader(sentences(400, 0), 9, shuffle=True, collate_fn=padded)
    model, optimizer, scaler, loader = trial.prepare(model, optimizer, scaler, loader)
    for step, tokens in trial.steps(400, loader):
        optimizer.param_groups[0]["lr"] = config["lr"] * min(1, (step + 1) / 20)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens) / 2
        scaler.scale(loss).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if step % 100 == 99:
            with torch.no_grad():
                trial.report(val_perplexity=math.exp(model.eval()(padded(sentences(30, 1)))))
            model.train()


def gan(config, trial):
    """With a gradient penalty, and two steps of the critic for each of the generator."""
    generator = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 192))
    critic = nn.Sequential(nn.Linear(192, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
    nn.utils.parametrizations.spectral_norm(critic[0])
    optimizers = [torch.optim.Adam(each.parameters(), config["lr"]) for each in (generator, critic)]
    loader = DataLoader(pictures(200, 0)[0].flatten(1), 25, shuffle=True)
    *_, loader = trial.prepare(generator, critic, *optimizers, loader)
    for _ in trial.epochs(3):
        for real in loader:
            for _ in range(2):
                fake = generator(torch.randn(len(real), 5)).detach()
                between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
                (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
                penalty = (slope.norm(dim=1) - 1).square().mean()
                optimizers[1].zero_grad()
                (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
                optimizers[1].step()
            optimizers[0].zero_grad()
            loss = -critic(generator(torch.randn(len(real), 5))).mean()
            loss.backward()
            optimizers[0].step()
        trial.report(generator_loss=loss.item(), train_penalty=penalty.item())


def vae(config, trial, reduce=lambda total, x: total / len(x)):
    encoder, decoder = nn.Linear(192, 8), nn.Sequential(nn.Linear(4, 192), nn.Sigmoid())
    model = nn.ModuleList([encoder, decoder])
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loader = DataLoader(pictures(200, 0)[0].flatten(1), 25, shuffle=True)
    model, optimizer, loader = trial.prepare(model, optimizer, loader)
    validation = trial.prepare_eval(DataLoader(pictures(60, 1)[0].flatten(1), 20))

    def elbo(x):
        mean, log_variance = encoder(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, (log_variance / 2).exp()).rsample()
        divergence = -0.5 * torch.sum(1 + log_variance - mean.square() - log_variance.exp())
        return reduce(F.binary_cross_entropy(decoder(code), x, reduction="sum") + divergence, x)

    for _ in trial.epochs(3):
        total = 0.0
        for x in loader:
            optimizer.zero_grad()
            (loss := elbo(x)).backward()
            optimizer.step()
            total += loss.item() * len(x)
        with torch.no_grad():
            score = sum(elbo(x).item() for x in validation) / len(validation)
        trial.report(val_loss=score, train_loss=total / len(loader.dataset))


def contrastive(config, trial, gathers=True):
    model = small_resnet(6)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loader = DataLoader(Augmented(200, 0, views=2), 20, shuffle=True, drop_last=True)
    model, optimizer, loader = trial.prepare(model, optimizer, loader)
    for _ in trial.epochs(3):
        for *views, _ in loader:
            codes = [F.normalize(model(view)) for view in views]
            first, second = map(trial.gather, codes) if gathers else codes
            loss = F.cross_entropy(first @ second.T / 0.2, torch.arange(len(first)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trial.report(loss=loss.item())


def lora(config, trial):
    import peft

    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["linear1", "linear2", "head"])
    model = peft.get_peft_model(LanguageModel(), adapters)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], config["lr"])
    loader = DataLoader(sentences(100, 0), 8, shuffle=True, collate_fn=padded)
    model, optimizer, loader = trial.prepare(model, optimizer, loader)
    validation = trial.prepare_eval(DataLoader(sentences(40, 1), 8, collate_fn=padded))
    for _ in trial.epochs(3):
        model.train()
        for tokens in loader:
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            trial.report(val_loss=torch.stack([model.eval()(each) for each in validation]).mean())
