"""`topk`, its index and its calibration."""
