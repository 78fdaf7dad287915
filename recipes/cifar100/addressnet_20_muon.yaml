# Our schedule with Muon: a fifth of the paper's epochs.
# Its settings were chosen on a fifth of the training images.
seed_everything: 0
trainer:
  max_epochs: 60
model:
  name: addressnet_20
  optimizer: grouped_muon
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.25
  label_smoothing: 0.1
  schedule: linear
  warmup_steps: 100
data:
  class_path: lit_shift.data.CIFAR100DataModule
  init_args:
    padding: 2
