epochs: 2
optimizer:
  lr: 0.5
