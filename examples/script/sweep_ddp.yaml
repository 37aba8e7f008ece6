# In this folder: tune-sgd run sweep_ddp.yaml [--use-gpu]
program: train_ddp.py
method: bayes
metric: {name: val/loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-3, max: 1}
early_terminate: {type: hyperband, min_iter: 2}
run_cap: 12
tune_sgd:
  num_workers: 2
  shared: [data]
