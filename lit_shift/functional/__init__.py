"""One file per op family: its plain-PyTorch reference, native op, fake kernel and autograd."""
