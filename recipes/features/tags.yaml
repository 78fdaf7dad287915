# One layer on fixed features whose rows have several labels.
seed_everything: 0
trainer:
  max_epochs: 10
model:
  name: softmax_layer
  optimizer: adamw
  lr: 0.02
  weight_decay: 0.0
  schedule: linear
data:
  class_path: lit_shift.data.FeatureDataModule
  init_args:
    val_fraction: 0.1
