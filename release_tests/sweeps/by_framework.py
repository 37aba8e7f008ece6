"""The sweep in a framework, on tune_sgd or on Ray Train v2's own integration.

Both save a checkpoint in each epoch, since Ray's callbacks report only with one. With --mutate it
trains one trial, resumes that under ten times the rate, and hands in how much the rate in use grew.
"""

import os
import tempfile

import framework_work
import work

args = work.arguments("--transformers", "--ray-train", "--mutate")
# By default the controller takes one report in two seconds.
os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"

import ray  # noqa: E402
from ray import tune  # noqa: E402

folder, in_transformers, storage = args.folder, args.transformers, tempfile.mkdtemp(dir=args.folder)
ACCURACY, RATE = (
    ("eval_accuracy", "eval_lr_in_use") if in_transformers else ("val_accuracy", "lr_in_use")
)


def lightning_loop(config):
    import lightning
    from ray.train import lightning as glue

    trainer = lightning.Trainer(
        max_epochs=config["epochs"],
        devices="auto",
        strategy=glue.RayDDPStrategy(),
        plugins=[glue.RayLightningEnvironment()],
        callbacks=[glue.RayTrainReportCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Or every trial would shuffle alike, and that order's luck would show in the mean accuracy.
    lightning.seed_everything(round(config["lr"] * 1e6))
    module = framework_work.lightning_module(folder, config)
    loaders = framework_work.loaders(folder, work.BATCH // work.WORKERS)
    saved = config.get("resume") and f"{config['resume']}/checkpoint.ckpt"
    glue.prepare_trainer(trainer).fit(module, *loaders, ckpt_path=saved)


def transformers_loop(config):
    import torch.distributed
    from ray.train.huggingface import transformers as glue

    class Report(glue.RayTrainReportCallback):
        def on_save(self, *args, **kwargs):
            # Or rank 1 copies the folder while rank 0 still writes it, and some trials fail.
            torch.distributed.barrier()
            super().on_save(*args, **kwargs)

    saving = {"output_dir": f"{storage}/{config['lr']}", "save_strategy": "epoch"}
    trainer = framework_work.transformers_trainer(folder, config, config["epochs"], **saving)
    trainer.add_callback(Report())
    glue.prepare_trainer(trainer).train(config.get("resume") and f"{config['resume']}/checkpoint")


def on_ray_train(config, callbacks=()):
    import ray.train.torch

    return ray.train.torch.TorchTrainer(
        transformers_loop if in_transformers else lightning_loop,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=work.WORKERS),
        run_config=ray.train.RunConfig(f"train-{config['lr']}", storage, callbacks=[*callbacks]),
    ).fit()


def ray_train_trial(config):
    from ray.tune.integration.ray_train import TuneReportCallback

    on_ray_train(config, [TuneReportCallback()])


def our_trainable():
    if in_transformers:
        from tune_sgd import huggingface

        return huggingface.as_trainable(
            lambda config: framework_work.transformers_trainer(folder, config, config["epochs"]),
            num_workers=work.WORKERS,
        )
    from tune_sgd import lightning

    return lightning.as_trainable(
        lambda config: framework_work.lightning_module(folder, config),
        lambda config: framework_work.loaders(folder, work.BATCH),
        trainer_config=lambda config: {"max_epochs": config["epochs"]},
        num_workers=work.WORKERS,
    )


def run(config, **options):
    if not args.ray_train:
        options["checkpoint_config"] = tune.CheckpointConfig(checkpoint_frequency=1)
    return tune.run(
        ray_train_trial if args.ray_train else our_trainable(),
        config=config,
        # Tune does not see v2's workers, so without a limit its trials would take their CPUs.
        max_concurrent_trials=1,
        reuse_actors=True,
        storage_path=storage,
        verbose=0,
        **options,
    ).trials


def rates_in_use():
    first, second = {"lr": 0.005, "epochs": 1}, {"lr": 0.05, "epochs": 2}
    if args.ray_train:
        before = on_ray_train(first)
        after = on_ray_train(second | {"resume": before.checkpoint.path})
        return before.metrics[RATE], after.metrics[RATE]
    (before,) = run(first)
    (after,) = run(second, restore=before.checkpoint.path)
    return before.last_result[RATE], after.last_result[RATE]


if args.ray_train:
    ray.init(address="local", num_cpus=1 + work.WORKERS, include_dashboard=False)
else:
    import tune_sgd

    tune_sgd.init(num_cpus=1 + work.WORKERS)
if args.mutate:
    before, after = rates_in_use()
    work.hand_in(folder, [after / before])
else:
    trials = run({"lr": tune.grid_search(work.rates(args)), "epochs": args.epochs})
    work.hand_in(folder, (trial.last_result[ACCURACY] for trial in trials))
