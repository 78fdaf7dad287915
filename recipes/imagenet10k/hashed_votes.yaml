# One softmax layer on fixed features, with the paper's votes: 256 hashes, 3 sections, window 8.
seed_everything: 0
trainer:
  max_epochs: 3
model:
  name: softmax_layer
  lr: 3.2
  weight_decay: 0.0
  schedule: linear
  head:
    scoring: votes
data:
  class_path: lit_shift.data.FeatureDataModule
