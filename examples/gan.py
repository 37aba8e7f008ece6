"""A GAN with two models and two optimizers, which learns to draw points on a ring."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from tune_sgd import PyTorchTrainer, TrainingOperator

NOISE = 8
RADIUS = 2.0


def make_data(config):
    angles = torch.rand(4096) * 2 * torch.pi
    return TensorDataset(RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1))


def make_models(config):
    def mlp(inputs, outputs):
        hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    return mlp(NOISE, 2), mlp(2, 1)


def make_optimizers(models, config):
    return [torch.optim.Adam(m.parameters(), config["lr"], betas=(0.5, 0.999)) for m in models]


class GanOperator(TrainingOperator):
    def train_batch(self, batch, batch_info):
        generator, critic = self.models
        generator_optimizer, critic_optimizer = self.optimizers
        (real,) = batch
        fake = generator(torch.randn(len(real), NOISE, device=self.device))

        # Each backward() averages over the replicas, as it would under DDP.
        critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        generator_loss = softplus(-critic(fake)).mean()
        generator_optimizer.zero_grad()
        generator_loss.backward()
        generator_optimizer.step()
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(argv)

    with PyTorchTrainer(
        make_models,
        make_data,
        make_optimizers,
        training_operator_cls=GanOperator,
        config={"lr": 1e-3},
        batch_size=128,
        num_workers=args.num_workers,
        seed=0,
    ) as trainer:
        for _ in range(args.epochs):
            result = trainer.train()
            print(f"epoch {result['epoch']}: critic loss {result['train_critic_loss']:.3f}")
        generator, _ = trainer.get_model()

    radii = generator(torch.randn(2000, NOISE)).detach().norm(dim=1)
    print(f"Radius of the drawn points: {radii.mean():.2f} ± {radii.std():.2f} (real: {RADIUS})")
    return radii


if __name__ == "__main__":
    main()
