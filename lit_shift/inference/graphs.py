"""A network as its own layers: replayed as a CUDA graph on a GPU, and else called as they are."""

import copy
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift.inference.runner import Runner
from lit_shift.wta.head import heads_in

MOST_GRAPHS = 8


class LayerNetwork(Runner):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        own = copy.deepcopy(model).float().eval().requires_grad_(False)
        own.set_grad_checkpointing(False)
        self.own = [own]  # a list hides it from .to() and the state dict
        self.lock = threading.Lock()

    def layers(self, x: Tensor) -> Tensor:
        halves = self.dtype == torch.bfloat16
        autocast = torch.autocast(self.device.type, torch.bfloat16, halves, cache_enabled=False)
        with torch.no_grad(), autocast:
            return self.own[0](x.float()).float()

    def run(self, x: Tensor) -> Tensor:
        with self.lock:  # a hashed head keeps an index
            return self.layers(x)


class _Graph(NamedTuple):
    graph: Any
    x: Tensor
    out: Tensor


class GraphNetwork(LayerNetwork):
    """Keeps a graph for each of the shapes that it saw last. Calls take turns on the GPU."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self.graphs: OrderedDict[torch.Size, _Graph] = OrderedDict()
        self.stream, self.finished = torch.cuda.Stream(self.device), torch.cuda.Event()
        # In eval mode a hashed head looks for changed weights on the host, which no graph can hold.
        heads = heads_in(self.own[0]).values()
        self.replays = not any(head.hashes and not head.settings["exact_eval"] for head in heads)

    def _capture(self, x: Tensor) -> _Graph:
        with torch.inference_mode(False):
            graph, own = torch.cuda.CUDAGraph(), x.new_zeros(x.shape, dtype=torch.float32)
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.layers(own)  # builds the kernels, and the shifts' plans
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                return _Graph(graph, own, self.layers(own))

    def run(self, x: Tensor) -> Tensor:
        with self.lock, torch.cuda.device(self.device):
            if not (self.replays and len(x)) or torch.cuda.is_current_stream_capturing():
                return self.layers(x)
            self.finished.wait()  # the last call may have used another stream
            if x.shape not in self.graphs:
                self.graphs[x.shape] = self._capture(x)  # this waits for the device
                if len(self.graphs) > MOST_GRAPHS:
                    self.graphs.popitem(last=False)
            self.graphs.move_to_end(x.shape)
            own = self.graphs[x.shape]
            own.x.copy_(x.detach())
            own.graph.replay()
            out = own.out.clone()
            self.finished.record()
            return out
