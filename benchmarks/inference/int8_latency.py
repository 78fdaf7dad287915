"""Races int8 at batch 1 against our float32, and against int8 in ONNX Runtime and OpenVINO.

python -m benchmarks.inference.int8_latency

Each peer quantises with its own tool, on the same images. ONNX Runtime gets both of its formats,
and each peer two ways to write our network. They may saturate their sums; errors are recorded.
"""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.common import harness, runtimes
from benchmarks.common.plain import plain_variants
from lit_shift import optimize_for_inference
from lit_shift.inference.export import onnx_bytes

OURS = {"Enhanced AddressNet-A": "enhanced_addressnet_a"}
OTHERS = {
    "MobileNetV4-Conv-S": "mobilenetv4_conv_small",
    "ShuffleNetV2 1.0": torchvision.models.shufflenet_v2_x1_0,
}
FORMATS = ("QDQ", "QOperator")


def write_graphs(model: nn.Module, images: Tensor, folder: Path) -> None:
    from onnxruntime import quantization as ort

    openvino, nncf = runtimes.import_openvino(), runtimes.import_openvino("nncf")
    feeds, plain = [{"input": image.numpy()} for image in images.split(1)], folder / "float32.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    plain.write_bytes(onnx_bytes(model, images[:1]))
    ort.quant_pre_process(plain, folder / "prepared.onnx", skip_symbolic_shape=True)
    for name in FORMATS:
        reader: Any = SimpleNamespace(get_next=partial(next, iter(feeds), None))
        options = {"per_channel": True, "activation_type": ort.QuantType.QUInt8}
        paths = folder / "prepared.onnx", folder / f"{name}.onnx"
        ort.quantize_static(*paths, reader, ort.QuantFormat[name], **options)
    quantised = nncf.quantize(openvino.Core().read_model(plain), nncf.Dataset(feeds))
    openvino.save_model(quantised, folder / "nncf.xml", compress_to_fp16=False)


def peers(model: nn.Module, images: Tensor, folder: Path) -> dict[str, runtimes.Side]:
    if not (folder / "nncf.xml").exists():
        write_graphs(model, images, folder)
    x = images[:1]
    sides = {"ONNX Runtime, float32": runtimes.in_onnx_runtime(folder / "float32.onnx", x)}
    for name in FORMATS:
        sides[f"ONNX Runtime, int8, {name}"] = runtimes.in_onnx_runtime(folder / f"{name}.onnx", x)
    sides["OpenVINO, float32"] = runtimes.in_openvino(folder / "float32.onnx", x, "f32")
    sides["OpenVINO, int8"] = runtimes.in_openvino(folder / "nncf.xml", x)
    return sides


def sides_of(label: str, folder: Path) -> tuple[dict[str, runtimes.Side], dict[str, float]]:
    source: Any = (OURS | OTHERS)[label]
    model, x = runtimes.realistic(source() if callable(source) else source)
    images = torch.cat([x, torch.randn(7, *x.shape[1:])])
    if label in OURS:
        fast = optimize_for_inference(model, dtype=torch.int8, calibration=images)
        sides: dict[str, runtimes.Side] = {"lit_shift, int8": partial(fast, x)}
        sides["lit_shift, float32"] = partial(optimize_for_inference(model), x)
        for form in ("reference", "sliced"):
            with runtimes.reference_backend():
                own = peers(plain_variants(model)[form], images, folder / form)
            sides |= {f"{name}, {form}": run for name, run in own.items()}
    else:
        sides = peers(model, images, folder)
    return sides, runtimes.errors(sides, runtimes.eager(model, x)())


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--graphs", type=Path, help="keeps the peers' graphs for the next run")
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        made = {
            label: sides_of(label, Path(args.graphs or scratch, label)) for label in OURS | OTHERS
        }
    sides = {f"{label}: {name}": run for label in made for name, run in made[label][0].items()}
    times, rows = runtimes.bursts(sides, args.rounds), {}
    for label, (_, errors) in made.items():
        own = {name: times[f"{label}: {name}"] for name in errors}
        ms = {name: harness.quartiles(each) for name, each in own.items()}
        ratios = {}
        if label in OURS:
            peer = runtimes.fastest(own, lambda side: "int8" in side and "lit_shift" not in side)
            for name in ("lit_shift, float32", peer):
                ratios[f"against {name}"] = harness.speed_up(own[name], own["lit_shift, int8"])
        rows[label] = {"ms": ms, "errors": errors, **ratios}
        print(f"\n{label}: median (quartiles) of {args.rounds} rounds")
        for key, values in (ms | ratios).items():
            error = f"ms, error {errors[key]:.1e}" if key in errors else ""
            print(f"  {key:48} {harness.spread(values):>28} {error}")
    harness.save({"rounds": args.rounds, "models": rows}, args.out)


if __name__ == "__main__":
    main()
