# Fine-tunes timm's pretrained ResNet-18 on your own class folders.
seed_everything: 0
trainer:
  max_epochs: 10
  log_every_n_steps: 5
model:
  name: resnet18.a1_in1k
  model_kwargs:
    pretrained: true
  optimizer: adamw
  lr: 1.0e-3
  weight_decay: 0.05
  label_smoothing: 0.1
  schedule: cosine
  warmup_steps: 10
data:
  class_path: lit_shift.data.ImageFolderDataModule
  init_args:
    batch_size: 32
