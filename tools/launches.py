"""Lists the launches that a piece of work would make on a GPU, without one.

`machine_code` runs this file with launches.cpp preloaded, and with the lit_shift of the checkout
that it reads. The real build's host code gets CPU tensors of the full size, and no kernel runs.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch

import lit_shift
from lit_shift.native import backend, loaders

Step = Callable[[], object]


def training(name: str, batch: int, half: torch.dtype) -> Step:
    model = timm.create_model(name)
    images = torch.zeros(batch, *model.pretrained_cfg["input_size"])

    def step() -> None:
        with torch.autocast("cpu", half):
            features = model.forward_features(images)
        features.backward(torch.empty_like(features))

    return step


def head(half: torch.dtype) -> Step:
    layer = lit_shift.WTAHashHead(512, 1_000_000, rehash_every=1)
    optimizer = lit_shift.HashedSGD(layer, 0.1, 0.9)
    x = torch.randn(512, 512, requires_grad=True)
    labels = torch.zeros(512, dtype=torch.int64)  # the one class that will seem to be active

    def step() -> None:
        with torch.autocast("cpu", half):
            layer.loss(x, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def selection(_: torch.dtype) -> Step:
    """The head's choice of classes: with sampling, and without."""
    # Here, so that the other parts run on a checkout without sampling.
    from lit_shift.functional import wta_hash, wta_sample, wta_select

    classes, x = 1_000_000, torch.zeros(256, 512)
    hasher = wta_hash.lookup_hasher(torch.zeros(128, 16, dtype=torch.int32))
    selection = wta_select.Selection(classes, 256, None, 1, 0, 0)
    given = (x, hasher, hasher.allocate_codes(classes), torch.zeros(2, classes), selection)

    def step() -> None:
        wta_sample.sample_by_lookup(*given, wta_sample.Sampling(128, 32e-6, torch.tensor(0)))
        wta_select.select_by_lookup(*given)

    return step


def search(half: torch.dtype) -> Step:
    """`topk` of a language model's head, for one token."""
    from lit_shift.functional.bounded_topk import RowCodes, Turn, bounded_topk, encode

    classes, x, mean = 128_256, torch.zeros(1, 2048), torch.zeros(2048)
    block = encode(torch.zeros(64, 2048), mean)
    coded = (part.new_empty(classes // 64 * len(part), *part.shape[1:]) for part in block)
    turn, rows = Turn(torch.zeros(16, 128, 128), torch.eye(16)), RowCodes(*coded, mean, mean)
    layer = torch.empty(classes, 2048, dtype=half), None, False
    return lambda: bounded_topk(x, turn, layer, rows, 1, 4.0, classes // 3)


def inference(_: torch.dtype) -> Step:
    """A first call, which launches what later ones replay as a graph."""
    model = timm.create_model("enhanced_addressnet_a")
    return lambda: lit_shift.optimize_for_inference(model)(torch.zeros(1, 3, 224, 224))


# Those of benchmarks/gpu/, and both forms of the scan. The head's step includes a rehash.
WORK: dict[str, Callable[[torch.dtype], Step]] = {
    "enhanced_addressnet_a": partial(training, "enhanced_addressnet_a", 256),
    "addressnet_20": partial(training, "addressnet_20", 128),
    "head": head,
    "selection": selection,
    "search": search,
    "inference": inference,
}


def _send_cpu_tensors_to_cuda_kernels() -> tuple[Path, torch.library.Library]:
    """Returns the build's path, and the registrations, which last as long as they are held."""
    loader: Any = loaders.CudaLoader()
    backend.LOADERS["cpu"] = loader
    path, loader.make_ready = loader.load(), lambda *_: None
    library = torch.library.Library("lit_shift_kernels", "IMPL")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for name in torch._C._dispatch_get_all_op_names():
        space, _, op = name.partition("::")
        if space == library.ns and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            overload = getattr(torch.ops.lit_shift_kernels, op).default
            library.impl(op, partial(overload.redispatch, cuda), "CPU")
    return path, library


def _zero_new_indices() -> None:
    """No kernel fills them, and torch's own ops would refuse what they happen to hold."""

    def new_empty(*arguments: Any, **options: Any) -> torch.Tensor:
        made = torch._C.TensorBase.new_empty(*arguments, **options)
        return made if made.is_floating_point() else made.zero_()

    torch.Tensor.new_empty = new_empty  # type: ignore[method-assign]


def main() -> None:
    """Writes the launches of a second step to the given file, and prints the build's path."""
    work, out, *gpu = sys.argv[1:]
    multiprocessors, architecture, shared_bytes = map(int, gpu)
    recorder = ctypes.CDLL(os.environ.pop("LD_PRELOAD"))
    recorder.describe_gpu(multiprocessors, architecture, shared_bytes)
    path, _held = _send_cpu_tensors_to_cuda_kernels()
    _zero_new_indices()
    step = WORK[work](torch.bfloat16 if architecture >= 80 else torch.float16)
    step()
    recorder.record_launches(os.fsencode(out))
    step()
    print(path)


if __name__ == "__main__":
    main()
