"""The check on Lightning and transformers trials."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from tests.checks.loops import TRAIN, VALIDATION, mlp
from tests.trials import spec_of
from tune_sgd.checks.running import ALL, run_check
from tune_sgd.checks.search import Search
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.lightning.settings import LightningSettings

pytestmark = pytest.mark.frameworks
CASES = pytest.mark.parametrize(("reduction", "outcome"), [("mean", "same"), ("sum", "differs")])


def outcomes(trials, group, reduction, **settings):
    config = {"lr": 0.01, "reduction": reduction}
    trials.start(spec_of(group, config=config, **settings))
    findings = run_check(trials.session, ALL, Search({("lr",): [0.1]}), config)
    return [each.outcome for each in findings], findings


@CASES
def test_lightning_is_rehearsed_without_its_logger(trials, tmp_path, reduction, outcome):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.net, self.config = mlp(), config

        def training_step(self, batch, _):
            return cross_entropy(self.net(batch[0]), batch[1], reduction=self.config["reduction"])

        def validation_step(self, batch, _):
            self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.config["lr"])

    def options(config):
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
        return {"logger": logger, "val_check_interval": 7, "limit_train_batches": 0.3}

    found, findings = outcomes(
        trials,
        LightningSettings,
        reduction,
        module_creator=Module,
        data_creator=lambda config: (DataLoader(TRAIN, 4, True), DataLoader(VALIDATION, 10)),
        trainer_config=options,
    )
    assert found == [outcome, "same", "same", "same"], findings
    assert not list(tmp_path.iterdir())


@CASES
def test_transformers_keeps_its_global_batch_on_one_worker(trials, tmp_path, reduction, outcome):
    import transformers

    class Net(nn.Module):
        def __init__(self, reduction):
            super().__init__()
            self.net, self.reduction = mlp(), reduction

        def forward(self, x, labels):
            return {"loss": cross_entropy(self.net(x), labels, reduction=self.reduction)}

    def create(config):
        args = transformers.TrainingArguments(
            tmp_path,
            learning_rate=config["lr"],
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_grad_norm=0,
            max_steps=1000,
            eval_strategy="steps",
            eval_steps=500,
            report_to=["tensorboard"],
        )
        train, held_out = ([{"x": x, "labels": y} for x, y in each] for each in (TRAIN, VALIDATION))
        model = Net(config["reduction"])
        return transformers.Trainer(model, args, train_dataset=train, eval_dataset=held_out)

    found, findings = outcomes(trials, TransformersSettings, reduction, trainer_creator=create)
    assert found == [outcome, "same", "same", "same"], findings
    assert not list(tmp_path.iterdir())
