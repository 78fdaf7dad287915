# One softmax layer on fixed features, with the hashed head at its defaults.
seed_everything: 0
trainer:
  max_epochs: 3
model:
  name: softmax_layer
  lr: 3.2
  weight_decay: 0.0
  schedule: linear
  head: {}
data:
  class_path: lit_shift.data.FeatureDataModule
