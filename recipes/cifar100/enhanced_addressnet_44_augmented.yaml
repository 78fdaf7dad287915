# Our schedule with stronger augmentation: a third of the paper's epochs.
# Its settings were chosen on held-out training images, with enhanced_addressnet_20 at 16 pixels.
# It made the weights enhanced_addressnet_44.augmented_cifar100.
seed_everything: 0
trainer:
  max_epochs: 100
model:
  name: enhanced_addressnet_44
  model_kwargs:
    output_relu: true
  optimizer: grouped_muon
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.02
  label_smoothing: 0.1
  schedule: linear
  warmup_steps: 100
data:
  class_path: lit_shift.data.CIFAR100DataModule
  init_args:
    padding: 4
    augment_policy: trivial_augment
