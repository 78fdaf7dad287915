"""A network in each runtime that a user might deploy it in, on torch's number of threads."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import timm
import torch
from torch import Tensor, nn

from lit_shift.inference.export import onnx_bytes

Side = Callable[[], Any]


@contextmanager
def reference_backend() -> Iterator[None]:
    before, os.environ["LIT_SHIFT_BACKEND"] = os.getenv("LIT_SHIFT_BACKEND", ""), "reference"
    try:
        yield
    finally:
        os.environ["LIT_SHIFT_BACKEND"] = before


def realistic(model: nn.Module | str) -> tuple[nn.Module, Tensor]:
    """The model in eval mode, with the statistics of random images; and one more such image."""
    torch.manual_seed(0)
    made: Any = timm.create_model(model) if isinstance(model, str) else model
    size = getattr(made, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    for norm in made.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            nn.init.uniform_(norm.weight, 0.2, 0.6)
            nn.init.uniform_(norm.bias, 0.0, 0.4)
    with reference_backend():
        made.requires_grad_(False).train()(torch.randn(8, *size))
    return made.eval(), torch.randn(1, *size)


def runtimes(model: nn.Module, x: Tensor, bfloat16: bool = False) -> dict[str, Side]:
    # Importing OpenVINO sends a usage report, unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import onnxruntime
    import openvino

    graph, array, threads = onnx_bytes(model, x), x.numpy(), torch.get_num_threads()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    sides = {"ONNX Runtime": lambda: session.run(None, {"input": array})[0]}
    core = openvino.Core()
    for name, precision in [("OpenVINO", "f32"), ("OpenVINO, bfloat16", "bf16")][: 1 + bfloat16]:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
        config |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        request = core.compile_model(core.read_model(graph), "CPU", config).create_infer_request()
        sides[name] = lambda r=request: r.infer([array], share_inputs=True, share_outputs=True)[0]
    return sides


def eager(model: nn.Module, x: Tensor) -> Side:
    @torch.inference_mode()
    def run() -> Tensor:
        with reference_backend():
            return model(x)

    return run


def errors(sides: Mapping[str, Side], expected: Tensor) -> dict[str, float]:
    """Each side's distance from these logits, over their norm. A wrong side ends the run."""
    found = {}
    for name, run in sides.items():
        actual = torch.as_tensor(run())[: len(expected)].to(expected.device)
        found[name] = ((actual - expected).norm() / expected.norm()).item()
        if not found[name] < (0.1 if "bfloat16" in name else 1e-2 if expected.is_cuda else 1e-4):
            raise SystemExit(f"{name} is off by {found[name]:.2g}")
    return found


def bursts(sides: Mapping[str, Side], rounds: int) -> dict[str, list[float]]:
    """Milliseconds per call: in each round, the median of a burst of each side.

    A pause lets the last side's threads stop spinning, and an untimed call fills the caches.
    """
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            time.sleep(0.05)
            run()
            own: list[float] = []
            while sum(own) < 0.06:
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
            times[name].append(statistics.median(own) * 1e3)
    return times


def fastest(times: Mapping[str, list[float]], among: Callable[[str], bool]) -> str:
    return min(filter(among, times), key=lambda name: statistics.median(times[name]))
