"""A network in each runtime that a user might deploy it in, on torch's number of threads."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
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


def import_openvino(module: str = "openvino") -> Any:
    # Importing OpenVINO or NNCF sends a usage report, unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module(module)


def in_onnx_runtime(graph: bytes | Path, x: Tensor) -> Side:
    import onnxruntime

    options, array = onnxruntime.SessionOptions(), x.numpy()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"input": array})[0]


def in_openvino(graph: bytes | Path, x: Tensor, precision: str | None = None) -> Side:
    """`precision` is that of the layers that are not quantised; by default the fastest."""
    core, array = import_openvino().Core(), x.numpy()
    config = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
    config |= {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = core.compile_model(core.read_model(graph), "CPU", config).create_infer_request()
    return lambda: request.infer([array], share_inputs=True, share_outputs=True)[0]


def runtimes(model: nn.Module, x: Tensor, bfloat16: bool = False) -> dict[str, Side]:
    graph = onnx_bytes(model, x)
    sides = {"ONNX Runtime": in_onnx_runtime(graph, x), "OpenVINO": in_openvino(graph, x, "f32")}
    if bfloat16:
        sides["OpenVINO, bfloat16"] = in_openvino(graph, x, "bf16")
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
        limit = 0.1 if "bfloat16" in name else 1e-2 if expected.is_cuda else 1e-4
        # Some random networks amplify int8's rounding. Unrelated logits are off by 1.4.
        if not found[name] < (1 if "int8" in name else limit):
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
