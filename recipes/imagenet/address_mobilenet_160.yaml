# The paper's ImageNet schedule at 160 pixels, 90 epochs. It reports 43.6% top-1.
seed_everything: 0
trainer:
  max_epochs: 90
model:
  name: address_mobilenet_025.untrained_r160
  weight_decay: 1.0e-4
  schedule: epochs
  milestones: [30, 60]
  factors: [0.1, 0.1]
data:
  class_path: lit_shift.data.ImageFolderDataModule
  init_args:
    image_size: 182
    crop_size: 160
    count_duplicates: true  # as published figures do
