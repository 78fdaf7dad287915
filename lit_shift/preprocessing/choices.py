"""Names that the command line needs before it has imported torch."""

IMAGE_KEYS = ("mean", "std", "image_size", "crop_size", "interpolation", "crop_mode")
INTERPOLATION_NAMES = ("bilinear", "bicubic", "lanczos", "hamming", "box", "nearest")
