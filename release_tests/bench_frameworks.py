"""A step of a Lightning or transformers trial, beside the plain framework under DDP on gloo.

The contenders take turns, and ratios are taken within each round. The plain framework runs in the
processes of an idle pool, which have a gloo group as under torchrun.
"""

import argparse
import functools
import statistics
import tempfile
import time

import common
import lightning
import models
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.trials import Trials, spec_of
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.lightning.settings import LightningSettings

ROUNDS, WORKERS, BATCH = 15, 2, 64
#: The first steps of a run are left out, since DDP builds its buckets in them.
WARM_UP, STEPS = 5, 30
MODELS = {
    "MLP": lambda: models.mlp(784, 256, 10),
    "large MLP": lambda: models.mlp(784, 1024, 1024, 10),
}
BERTS = {"BERT, 1 layer of 32": (1, 32), "BERT, 2 layers of 128": (2, 128)}


class Clock:
    def __init__(self):
        self.ticks = []

    def tick(self):
        self.ticks.append(time.perf_counter())

    def milliseconds(self):
        return 1000 * (self.ticks[-1] - self.ticks[-1 - STEPS]) / STEPS


class Module(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.net, self.clock = MODELS[config["model"]](), Clock()

    def training_step(self, batch):
        self.clock.tick()
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def on_train_epoch_end(self):
        self.log("ms", self.clock.milliseconds(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def images(batch_size):
    count = BATCH * (WARM_UP + STEPS)
    data = TensorDataset(torch.randn(count, 784), torch.randint(10, (count,)))
    return DataLoader(data, batch_size, shuffle=True)


def plain_lightning(config):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        max_epochs=1,
        strategy="ddp",
        devices=WORKERS,
        plugins=[TorchElasticEnvironment()],
        logger=False,
        **quiet,
    )
    trainer.fit(Module(config), images(BATCH // WORKERS))
    return trainer.callback_metrics["ms"].item()


class Timed(transformers.TrainerCallback, Clock):
    def on_step_begin(self, args, state, control, **_):
        self.tick()

    def on_log(self, args, state, control, logs, **_):
        logs["ms"] = self.milliseconds()


def bert_trainer(config):
    layers, width = BERTS[config["model"]]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    shape = transformers.BertConfig(vocab_size=2000, num_attention_heads=2, **sizes)
    rows = torch.randint(2000, (16 * (WARM_UP + STEPS), 32))
    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        num_train_epochs=1,
        per_device_train_batch_size=16 // WORKERS,
        logging_strategy="epoch",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row[0] % 2} for row in rows]
    model = transformers.BertForSequenceClassification(shape)
    return transformers.Trainer(model, args, train_dataset=data, callbacks=[Timed()])


def plain_transformers(config):
    trainer = bert_trainer(config)
    trainer.pop_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer.pop_callback(Timed).milliseconds()


def contest(name, plain, group, **settings):
    config = {"model": name}
    specs = [spec_of(group, config=config, backend=each, **settings) for each in ("auto", "gloo")]
    pools = [Trials(), Trials(), Trials()]
    try:
        # A function that returns at once, so that nothing of ours is left in these processes.
        idle = pools[2].of(lambda config, trial: None, settings={"backend": "gloo"})
        rounds = [
            [
                idle.on_ranks(functools.partial(plain, config))[0],
                *(
                    pool.start(spec).rows(1)[0]["ms"]
                    for pool, spec in zip(pools, specs, strict=False)
                ),
            ]
            for _ in range(1 + ROUNDS)
        ][1:]
    finally:
        for pool in pools:
            pool.close()
    ratios = [statistics.median(times[n] / times[0] for times in rounds) for n in (1, 2)]
    return [name, *map(statistics.median, zip(*rounds, strict=True)), *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["lightning", "transformers"])
    only, rows = parser.parse_args().only, []
    for name in MODELS if only != "transformers" else ():
        creators = {"module_creator": Module, "data_creator": lambda config: images(BATCH)}
        rows += [
            contest(
                name,
                plain_lightning,
                LightningSettings,
                **creators,
                trainer_config={"max_epochs": 1},
            )
        ]
    for name in BERTS if only != "lightning" else ():
        rows += [
            contest(name, plain_transformers, TransformersSettings, trainer_creator=bert_trainer)
        ]
    common.print_table(["model", "plain, ms", "trial", "on gloo", "trial / plain", "on gloo"], rows)
    for name, *_, default, gloo in rows:
        common.target(f"{name}, trial / plain", default, most=1.05)
        common.target(f"{name}, trial on gloo / plain", gloo, most=1.05)
    common.finish()


if __name__ == "__main__":
    main()
