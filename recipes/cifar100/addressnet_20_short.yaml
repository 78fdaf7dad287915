# Our short schedule, which made the weights addressnet_20.short_cifar100.
seed_everything: 0
trainer:
  max_epochs: 30
model:
  name: addressnet_20
  model_kwargs:
    output_relu: true
  optimizer: muon
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.03
  label_smoothing: 0.05
  schedule: linear
  warmup_steps: 100
data:
  class_path: lit_shift.data.CIFAR100DataModule
  init_args:
    padding: 2
