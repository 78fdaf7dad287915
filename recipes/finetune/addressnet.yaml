# Fine-tunes the shipped addressnet_20 on your own class folders, with nothing to download.
# On the flower photos, these weights end a point above addressnet_20.paper_cifar100.
seed_everything: 0
trainer:
  max_epochs: 9
  log_every_n_steps: 5
model:
  name: addressnet_20.short_cifar100
  model_kwargs:
    pretrained: true
  optimizer: muon
  lr: 0.01
  weight_decay: 0.03
  label_smoothing: 0.1
  schedule: linear
  warmup_steps: 50
data:
  class_path: lit_shift.data.ImageFolderDataModule
  init_args:
    batch_size: 32
    image_size: 64
    crop_size: 56
    train_image_size: 112
    crop_scale: [0.3, 1.0]
