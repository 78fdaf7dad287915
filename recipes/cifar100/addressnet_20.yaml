# The paper's CIFAR-100 schedule, 300 epochs, for which it reports 68.68% top-1.
# The paper does not state its augmentation, nor what weight decay applies to: we pad, crop and
# flip, and spare batch-norm and biases. Its batch-norms saw a quarter of the batch each, and its
# milestones go on past the 117,300 steps of 300 epochs.
seed_everything: 0
trainer:
  max_epochs: 300
model:
  name: addressnet_20
  optimizer: momentum  # SGD that spares batch-norm and biases the weight decay
  # 300 epochs end at step 117,300, before the last of these.
  milestones: [32000, 48000, 64000, 80000, 96000, 112000, 128000]
  factors: [0.1, 0.1, 0.5, 0.5, 0.5, 0.5, 0.5]
data:
  class_path: lit_shift.data.CIFAR100DataModule
