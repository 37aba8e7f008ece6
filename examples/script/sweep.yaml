# In this folder: tune-sgd run sweep.yaml
program: train.py
method: bayes
metric: {name: val_loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 0.1}
  width: {values: [32, 128, 512]}
  batch-size: {values: [32, 128]}
tune_sgd:
  budget: 100
  metrics: {val_loss: 'Average loss: ([\d.]+)'}
  shared: [data]
