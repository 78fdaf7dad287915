"""The networks and their layers, called from Python, at sizes that nothing was tuned for."""

from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from benchmarks.common import runtimes
from benchmarks.common.plain import plain_variants
from benchmarks.interfaces.case import CASES, Inputs, Race, case
from benchmarks.training.step import stepper
from lit_shift import ShiftConv2d, address_shift, optimize_for_inference
from lit_shift.inference.export import onnx_bytes
from lit_shift.inference.sliced import SlicedShift, with_sliced_shifts

SMALL, LARGE = (35, 29), (161, 203)
FAMILIES = {
    "addressnet_20": SMALL,
    "enhanced_addressnet_a": LARGE,
    "address_mobilenet_025": LARGE,
    "addressresnet_32_nine": SMALL,
    "shiftresnet_20": SMALL,
}


def images(batch: int, size: tuple[int, int], channels: int = 3) -> tuple[str, Tensor]:
    return f"{batch} of {size[0]} × {size[1]}", torch.randn(batch, channels, *size)


def graph(inputs: Inputs, name: str, model: nn.Module) -> Path:
    if not (path := inputs.work / f"{name}.onnx").exists():
        path.write_bytes(onnx_bytes(with_sliced_shifts(model), images(2, FAMILIES[name])[1]))
    return path


def infer(name: str, inputs: Inputs) -> Race:
    model, (work, x) = runtimes.realistic(name)[0], images(inputs.count(1), FAMILIES[name])
    fast = optimize_for_inference(model)
    alternatives = {
        "PyTorch": runtimes.eager(with_sliced_shifts(model), x),
        "ONNX Runtime": runtimes.in_onnx_runtime(graph(inputs, name, model), x),
    }
    return Race(work, partial(fast, x), alternatives)


def train(name: str, inputs: Inputs) -> Race:
    model = timm.create_model(name)
    work, x = images(inputs.count(4 if FAMILIES[name] == SMALL else 1), FAMILIES[name])
    labels = torch.randint(model.num_classes, (len(x),))
    plain = plain_variants(model) if "addressnet" in name else {"sliced": with_sliced_shifts(model)}

    def gradients(own: nn.Module, backend: str) -> runtimes.Side:
        step = stepper(own, backend, x, labels)
        return lambda: step()[1]

    alternatives = {f"PyTorch, {way}": gradients(own, "reference") for way, own in plain.items()}
    return Race(work, gradients(model, "native"), alternatives, tolerance=0.05)


for _name in FAMILIES:
    CASES[f"infer_{_name}"], CASES[f"train_{_name}"] = partial(infer, _name), partial(train, _name)


@case
def infer_on_one_thread(inputs: Inputs) -> Race:
    torch.set_num_threads(1)
    return infer("enhanced_addressnet_a", inputs)


@case
def train_on_one_thread(inputs: Inputs) -> Race:
    torch.set_num_threads(1)
    return train("addressnet_20", inputs)


@case
def infer_in_int8(inputs: Inputs) -> Race:
    model, (work, x) = (
        runtimes.realistic("enhanced_addressnet_a")[0],
        images(inputs.count(1), LARGE),
    )
    rounded = optimize_for_inference(model, dtype=torch.int8, calibration=images(8, LARGE)[1])
    exact = optimize_for_inference(model)
    return Race(work, partial(rounded, x), {"Our float32": partial(exact, x)}, tolerance=0.3)


@case
def backbone(inputs: Inputs) -> Race:
    name, (work, x) = "enhanced_addressnet_a", images(1, (inputs.count(97), 331))
    classifier, model = runtimes.realistic(name)[0], timm.create_model(name, features_only=True)
    model = runtimes.realistic(model)[0]
    fast, whole = optimize_for_inference(model), optimize_for_inference(classifier)
    limits = {"the classifier": partial(whole, x)}
    return Race(work, lambda: fast(x)[1], {"Unoptimized": lambda: model(x)[1]}, limits=limits)


def _input_gradient(model: nn.Module, x: Tensor) -> runtimes.Side:
    return lambda: torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])[0]


@case
def shift_conv_in_a_users_network(inputs: Inputs) -> Race:
    model = nn.Sequential(nn.Conv2d(3, 40, 3, padding=1))
    for shape in ((40, 72, 1), (72, 72, 2), (72, 120, 1)):
        conv = ShiftConv2d(*shape[:2], stride=shape[2], groups=2)
        model.extend([conv, nn.BatchNorm2d(shape[1]), nn.SiLU()])
    work, x = images(inputs.count(4), SMALL)
    sides = [_input_gradient(own, x.requires_grad_()) for own in (model, with_sliced_shifts(model))]
    return Race(f"{work}, training", sides[0], {"PyTorch": sides[1]}, tolerance=1e-2)


@case
def shift_alone(inputs: Inputs) -> Race:
    work, x = images(inputs.count(4), SMALL, 72)
    sliced = SlicedShift(ShiftConv2d(72, 72))
    return Race(work, partial(address_shift, x), {"PyTorch": partial(sliced, x)})
