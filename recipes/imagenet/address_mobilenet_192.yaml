# The paper's ImageNet schedule at 192 pixels, 90 epochs.
seed_everything: 0
trainer:
  max_epochs: 90
model:
  name: address_mobilenet_025.untrained_r192
  weight_decay: 1.0e-4
  schedule: epochs
  milestones: [30, 60]
  factors: [0.1, 0.1]
data:
  class_path: lit_shift.data.ImageFolderDataModule
  init_args:
    image_size: 219
    crop_size: 192
    count_duplicates: true  # as published figures do
