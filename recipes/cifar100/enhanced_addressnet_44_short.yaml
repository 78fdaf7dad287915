# Our short schedule: a tenth of the paper's epochs.
seed_everything: 0
trainer:
  max_epochs: 30
model:
  name: enhanced_addressnet_44
  model_kwargs:
    output_relu: true
  optimizer: grouped_muon
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.05
  label_smoothing: 0.1
  schedule: linear
  warmup_steps: 100
data:
  class_path: lit_shift.data.CIFAR100DataModule
  init_args:
    padding: 4
