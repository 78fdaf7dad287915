"""A network as one native call on a GPU: the stem, a graph of the blocks, and the classifier."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.inference.cuda_program import CudaPlanner, fits
from lit_shift.inference.folding import Block, Conv
from lit_shift.inference.head import Head
from lit_shift.inference.runner import Runner

MOST_GRAPHS = 8
# Of a batch's images together. Above this the launches' cost is hidden, so no workspace is kept.
MOST_GRAPH_PIXELS = 1 << 20
# A larger batch runs in pieces, which bounds the workspace.
MOST_PIXELS = 1 << 22
# The kernels' classifier reads the weights for each sample. A larger batch gets a matrix product.
MOST_CLASSIFIED = 8


class _Replay:
    """A workspace, which one stream alone uses, and the graph that works in it.

    So torch's allocator can hand the memory on as soon as this is dropped: whatever gets it next
    runs on the same stream, after the replays that are still queued.
    """

    def __init__(self, workspace: Tensor) -> None:
        self.workspace, self.graph = workspace, 0


class CudaNetwork(Runner):
    def __init__(self, model: Any, dtype: torch.dtype, stem: Conv, blocks: Sequence[Block]) -> None:
        weight = model.stem.conv.weight
        too_old = weight.is_cuda and torch.cuda.get_device_capability(weight.device) < (8, 0)
        if (dtype == torch.bfloat16 and too_old) or not fits(dtype, blocks):
            dtype = torch.float32
        super().__init__(model, dtype)
        self.kernels = native.kernels(weight)
        self.network = self.kernels.folded_network.default
        self.head = Head(model.head, stem, blocks)
        self.program = CudaPlanner(dtype).plan(stem, blocks, self.device)
        self.replays: OrderedDict[tuple, _Replay] = OrderedDict()
        self.lock = threading.Lock()
        self.streams: set[torch.Stream] = set()
        self.last_stream = self._stream()
        if weight.is_cuda:
            self.last_stream.synchronize()  # the weights are ready for any other stream

    def _stream(self) -> torch.Stream:
        if self.device.type == "cuda":
            return torch.accelerator.current_stream(self.device.index)
        return torch.Stream(self.device)

    def _is_capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device.index):
            return torch.cuda.is_current_stream_capturing()

    def run(self, x: Tensor) -> Tensor:
        x = x.detach().float().contiguous()
        (batch, _, height, width), head = x.shape, self.head
        weight, bias = head.classifier
        multiplies = weight is not None and batch > MOST_CLASSIFIED
        out = x.new_empty(batch, head.channels) if multiplies else head.new_output(x)
        classifier = (None, None) if multiplies else head.classifier
        tf32 = self.dtype == torch.float32 and native.allows_tf32()
        stream = None if self._is_capturing() else self._stream()

        # Threads that share a stream share a workspace, so each queues its whole call in turn.
        with self.lock:
            if stream is not None:
                self._adopt(stream)
            if stream is not None and 0 < batch * height * width <= MOST_GRAPH_PIXELS:
                own = self._replay(x, tf32, stream)
                self.network(x, *self.program, tf32, own.workspace, own.graph, *classifier, out)
            else:  # in the caller's capture, the workspace comes from that graph's pool
                samples = max(MOST_PIXELS // (height * width), 1)
                for piece, result in zip(x.split(samples), out.split(samples), strict=True):
                    operands = (*self.program, tf32, self._workspace(piece), 0, *classifier)
                    self.network(piece, *operands, result)
                    del operands
            if weight is not None and multiplies:
                with torch.autocast(x.device.type, enabled=False):
                    return F.linear(out, weight, bias)
            return head.finish(out)

    def _adopt(self, stream: torch.Stream) -> None:
        """Makes the weights safe to use on this stream."""
        if self.device.type != "cuda":
            return
        rest = self.head.rest
        if stream not in self.streams:  # once dropped, they stay until its work is done
            self.streams.add(stream)
            others = [*rest.parameters(), *rest.buffers()] if rest else []
            for tensor in (self.program.constants, *self.head.classifier, *others):
                if tensor is not None and tensor.is_cuda:
                    tensor.record_stream(stream)
        if rest and stream != self.last_stream:  # a hashed head's index may still be in the making
            stream.wait_stream(self.last_stream)
        self.last_stream = stream

    def _workspace(self, x: Tensor) -> Tensor:
        return x.new_empty(self.kernels.folded_workspace_size(x, *self.program), dtype=self.dtype)

    def _replay(self, x: Tensor, tf32: bool, stream: torch.Stream) -> _Replay:
        """A shape gets its graph when it comes a second time."""
        key = (x.shape, tf32, stream)
        own = self.replays.get(key)
        if own is None:
            if len(self.replays) == MOST_GRAPHS:
                self.replays.popitem(last=False)
            own = self.replays[key] = _Replay(self._workspace(x))
        elif not own.graph:
            own.graph = self.kernels.folded_capture(x, *self.program, tf32, own.workspace)
            release = weakref.finalize(own, self.kernels.folded_release, own.workspace, own.graph)
            release.atexit = False
        self.replays.move_to_end(key)
        return own
