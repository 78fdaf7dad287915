# The paper's ImageNet schedule at 224 pixels, 90 epochs. It reports 46.0% top-1.
seed_everything: 0
trainer:
  max_epochs: 90
model:
  name: address_mobilenet_025.untrained_r224
  weight_decay: 1.0e-4
  schedule: epochs
  milestones: [30, 60]
  factors: [0.1, 0.1]
data:
  class_path: lit_shift.data.ImageFolderDataModule
  init_args:
    count_duplicates: true  # as published figures do
