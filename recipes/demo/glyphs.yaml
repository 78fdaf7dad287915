# `make demo`: two to five minutes on two cores, with nothing to download.
seed_everything: 0
trainer:
  max_epochs: 5
model:
  name: addressnet_20
  num_classes: 36
  schedule: cosine
  warmup_steps: 50
data:
  class_path: lit_shift.data.GlyphDataModule
