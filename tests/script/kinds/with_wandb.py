import wandb

run = wandb.init(project="toy", config={"lr": 0.5, "epochs": 2})
distance = 1.0
for epoch in range(wandb.config.epochs):
    distance *= 1 - 2 * wandb.config.lr
    wandb.log({"epoch": epoch, "val": {"loss": distance**2}, "note": "text"})
run.summary["test_loss"] = 7
run.finish()
