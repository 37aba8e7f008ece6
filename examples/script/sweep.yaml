# In this folder: tune-sgd run sweep.yaml
program: train.py
method: random
metric: {name: val_loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 0.1}
  width: {values: [32, 128, 512]}
  batch-size: {values: [32, 128]}
early_terminate: {type: hyperband, min_iter: 1}
run_cap: 20
tune_sgd:
  metrics: {val_loss: 'Average loss: ([\d.]+)'}
  shared: [data]
