# The paper's CIFAR-100 schedule, 300 epochs, for which it reports 68.64% top-1.
seed_everything: 0
trainer:
  max_epochs: 300
model:
  name: shiftresnet_20
  # 300 epochs end at step 117,300, before the last of these.
  milestones: [32000, 48000, 64000, 80000, 96000, 112000, 128000]
  factors: [0.1, 0.1, 0.5, 0.5, 0.5, 0.5, 0.5]
data:
  class_path: lit_shift.data.CIFAR100DataModule
