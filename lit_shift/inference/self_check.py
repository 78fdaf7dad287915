"""Runs the whole-network kernel on a small, ragged input against the layers."""

import timm
import torch

from lit_shift.inference.optimize import optimize_for_inference

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.03}


@torch.no_grad()
def network_faults() -> list[str]:
    model = timm.create_model(
        "enhanced_addressnet_20", stages=[(24, 2, 1), (48, 2, 2)], num_classes=0, global_pool=""
    )
    x = torch.randn(3, 3, 13, 14)
    results = {dtype: optimize_for_inference(model, dtype=dtype)(x) for dtype in TOLERANCE}
    expected = model.double().eval()(x.double())
    errors = {dtype: (own - expected).norm() / expected.norm() for dtype, own in results.items()}
    return [
        f"network ({str(dtype).removeprefix('torch.')}, {error:.1e})"
        for dtype, error in errors.items()
        if not error < TOLERANCE[dtype]
    ]
