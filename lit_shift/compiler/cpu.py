"""A network as one native call on a CPU."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import torch
from timm.models import FeatureDictNet
from torch import Tensor, nn

from lit_shift import native
from lit_shift.compiler.calibration import check_agreement
from lit_shift.compiler.cpu_program import CpuPlanner, fits_bfloat16, int8_program
from lit_shift.compiler.folding import FoldedNetwork
from lit_shift.compiler.head import Head
from lit_shift.compiler.quantization import quantize
from lit_shift.compiler.runner import Runner


class CpuRunner(Runner):
    def __init__(
        self,
        model: Any,
        network: FoldedNetwork,
        dtype: torch.dtype,
        calibration: Iterable[Any] = (),
    ) -> None:
        kernels = native.kernels()
        bfloat16 = dtype == torch.bfloat16 and kernels.has_bfloat16() and fits_bfloat16(network)
        super().__init__(model, dtype if bfloat16 or dtype == torch.int8 else torch.float32)
        quantized = quantize(network, calibration) if dtype == torch.int8 else None
        planner = CpuPlanner(self.dtype)
        self.program = int8_program(quantized) if quantized else planner.plan(network)
        self.outputs = planner.outputs
        self.op = kernels.cpu_network.default
        self.head = Head(nn.Identity() if network.levels else model.head, network)
        # A call takes a workspace for itself, so there are as many as calls have ever overlapped.
        self.workspaces: deque[Tensor] = deque()
        if quantized:
            check_agreement(self, CpuRunner(model, network, torch.float32), quantized.sample)

    def run(self, x: Tensor) -> Any:
        return self._call(x, [])

    def _call(self, x: Tensor, levels: list[Tensor], *places: list[int]) -> Tensor:
        x = x.detach().float().contiguous()
        out, classifier = self.head.new_output(x), self.head.classifier
        try:
            workspace = self.workspaces.pop()
        except IndexError:
            workspace = x.new_empty(0)
        while needed := self.op(x, *self.program, *classifier, workspace, out, levels, *places):
            workspace = x.new_zeros(needed)
        self.workspaces.append(workspace)
        return self.head.finish(out)


class CpuBackbone(CpuRunner):
    """A model of `features_only`. Its last level is the result, and the others are written too."""

    def __init__(self, model: Any, network: FoldedNetwork, dtype: torch.dtype) -> None:
        super().__init__(model, network, dtype)
        inner = network.levels[:-1]
        self.heads = [
            Head(nn.Identity(), FoldedNetwork(network.stem, network.blocks[:n])) for n in inner
        ]
        self.places = [
            list(column) for column in zip(*(self.outputs[n] for n in inner), strict=True)
        ]
        self.names = [*model.return_layers.values()] if type(model) is FeatureDictNet else None

    def run(self, x: Tensor) -> Any:
        x = x.float()
        levels = [head.new_output(x) for head in self.heads]
        maps = [*levels, self._call(x, levels, *self.places)]
        return OrderedDict(zip(self.names, maps, strict=True)) if self.names else maps
