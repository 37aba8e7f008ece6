import argparse

import lightning as L
import torch
from torch.utils.data import DataLoader


class Module(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return (self.weight - batch).square().mean()

    def validation_step(self, batch):
        self.log_dict({"val_loss": self.training_step(batch), "val_weight": self.weight})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    data = DataLoader(torch.ones(4), 4)
    L.Trainer(max_epochs=2).fit(Module(parser.parse_args().lr), data, data)
