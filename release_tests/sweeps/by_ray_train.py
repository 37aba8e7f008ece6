"""The sweep on Ray Train: v2 inside a function trainable, or v1 as `Tuner(TorchTrainer)`."""

import os

import work

args = work.arguments("--v1", "--short-poll")
os.environ["RAY_TRAIN_V2_ENABLED"] = "0" if args.v1 else "1"
if args.short_poll:
    # By default the controller takes one report in two seconds.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"

import ray.train.torch  # noqa: E402
from ray import train, tune  # noqa: E402

storage = str(args.folder / "results")


def train_loop(config):
    model = train.torch.prepare_model(work.make_model(args.folder))
    for accuracy in work.train_by_hand(model, work.load(args.folder), config, args.epochs):
        train.report({"val_accuracy": accuracy})


def run_v2(config):
    from ray.tune.integration.ray_train import TuneReportCallback

    name = f"train-{tune.get_context().get_trial_id()}"
    train.torch.TorchTrainer(
        train_loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=work.WORKERS),
        run_config=train.RunConfig(name, storage, callbacks=[TuneReportCallback()]),
    ).fit()


ray.init(address="local", num_cpus=1 + work.WORKERS, include_dashboard=False)
space = {"lr": tune.grid_search(work.rates(args))}
trainable = run_v2
if args.v1:
    scaling = train.ScalingConfig(num_workers=work.WORKERS)
    trainable = train.torch.TorchTrainer(train_loop, scaling_config=scaling)
    space = {"train_loop_config": space}
results = tune.Tuner(
    trainable,
    param_space=space,
    # Tune does not see v2's workers, so without a limit its trials would take their CPUs.
    tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=not args.v1),
    run_config=tune.RunConfig(
        storage_path=storage, verbose=0, stop=work.tune_stopper(args) if args.target < 1 else None
    ),
).fit()
work.hand_in(args.folder, (each.metrics.get("val_accuracy", 0) for each in results))
