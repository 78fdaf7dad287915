"""Channel statistics that both the model configurations and the data modules need."""

# Over all pixels of the training split, scaled to [0, 1].
CIFAR100_MEAN = (0.5071, 0.4865, 0.4409)
CIFAR100_STD = (0.2673, 0.2564, 0.2762)
