"""A network as one native call on a GPU: the stem, a graph of the blocks, and the classifier.

A shape gets a workspace at its first call on a stream, and a graph at its second. Each graph has
its own workspace and holds no cuBLAS call, so evicting one frees nothing that another uses.
"""

import threading
import weakref
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.compiler.cuda_program import CudaPlanner, fits_dtype
from lit_shift.compiler.folding import FoldedNetwork
from lit_shift.compiler.head import Head
from lit_shift.compiler.runner import Runner

MAX_GRAPHS = 8
# Elements of a workspace that is kept. With more work than that, a graph would gain nothing.
MAX_CACHED_WORKSPACE = 1 << 25
# A batch that needs more elements than this runs in chunks.
MAX_WORKSPACE = 1 << 28
# The kernels' classifier reads the weights for each sample. A larger batch gets a matrix product.
MAX_NATIVE_BATCH = 8


class _Replay:
    """A workspace, which one stream alone uses, and the graph that works in it.

    So torch's allocator can hand the memory on as soon as this is dropped: whatever gets it next
    runs on the same stream, after the replays that are still queued.
    """

    def __init__(self, workspace: Tensor) -> None:
        self.workspace, self.graph = workspace, 0


class CudaRunner(Runner):
    def __init__(self, model: Any, network: FoldedNetwork, dtype: torch.dtype) -> None:
        weight = model.stem.conv.weight
        too_old = weight.is_cuda and torch.cuda.get_device_capability(weight.device) < (8, 0)
        if (dtype == torch.bfloat16 and too_old) or not fits_dtype(dtype, network):
            dtype = torch.float32
        super().__init__(model, dtype)
        self.kernels = native.kernels(weight)
        self.op = self.kernels.cuda_network.default
        self.head = Head(model.head, network)
        self.program = CudaPlanner(dtype, self.device).plan(network)
        self.replays: OrderedDict[tuple, _Replay] = OrderedDict()
        self.lock = threading.Lock()
        self.is_cuda = weight.is_cuda  # the tests run these kernels on a CPU too
        if self.is_cuda:
            self.last_stream = torch.accelerator.current_stream(self.device.index)
            self.last_stream.synchronize()  # the weights are ready for any other stream

    def _is_capturing(self) -> bool:
        if not self.is_cuda:
            return False
        with torch.cuda.device(self.device.index):
            return torch.cuda.is_current_stream_capturing()

    def run(self, x: Tensor) -> Tensor:
        x, head = x.detach().float().contiguous(), self.head
        weight, bias = head.classifier
        uses_linear = weight is not None and x.size(0) > MAX_NATIVE_BATCH
        out = x.new_empty(x.size(0), head.channels) if uses_linear else head.new_output(x)
        classifier = (None, None) if uses_linear else head.classifier
        tf32 = self.dtype == torch.float32 and native.allows_tf32()

        # Threads that share a stream share a workspace, so each queues its whole call in turn.
        with self.lock:
            # In the caller's capture, the workspace has to come from that graph's pool.
            if own := None if self._is_capturing() else self._replay(x, tf32):
                self.op(x, *self.program, tf32, own.workspace, own.graph, *classifier, out)
            else:
                samples = max(MAX_WORKSPACE // self._workspace_size(x[:1]), 1) if x.size(0) else 1
                for chunk, result in zip(x.split(samples), out.split(samples), strict=True):
                    self.op(
                        chunk,
                        *self.program,
                        tf32,
                        self._allocate_workspace(chunk),
                        0,
                        *classifier,
                        result,
                    )
            if weight is not None and uses_linear:
                with torch.autocast(x.device.type, enabled=False):
                    return F.linear(out, weight, bias)
            return head.finish(out)

    def _workspace_size(self, x: Tensor) -> int:
        return self.kernels.cuda_network_workspace_size(x, *self.program)

    def _allocate_workspace(self, x: Tensor) -> Tensor:
        return x.new_empty(self._workspace_size(x), dtype=self.dtype)

    def _replay(self, x: Tensor, tf32: bool) -> _Replay | None:
        """A shape that is small enough gets a workspace, and a graph when it comes again."""
        key = (x.shape, tf32, self._join_stream())
        own = self.replays.get(key)
        if own is None:
            if not 0 < self._workspace_size(x[:1]) * x.size(0) <= MAX_CACHED_WORKSPACE:
                return None
            if len(self.replays) == MAX_GRAPHS:
                self.replays.popitem(last=False)
            own = self.replays[key] = _Replay(self._allocate_workspace(x))
        elif not own.graph:
            own.graph = self.kernels.cuda_network_capture(x, *self.program, tf32, own.workspace)
            release = weakref.finalize(
                own, self.kernels.cuda_network_release, own.workspace, own.graph
            )
            release.atexit = False
        self.replays.move_to_end(key)
        return own

    def _join_stream(self) -> torch.Stream | None:
        """Makes the weights safe to use on the current stream, and returns it."""
        if not self.is_cuda:
            return None
        stream, rest = torch.accelerator.current_stream(self.device.index), self.head.rest
        if stream == self.last_stream:
            return stream
        # Once dropped, they stay until this stream's work is done.
        others = [*rest.parameters(), *rest.buffers()] if rest is not None else []
        for tensor in (self.program.constants, *self.head.classifier, *others):
            if tensor is not None and tensor.is_cuda:
                tensor.record_stream(stream)
        if rest is not None:  # a hashed head's index may still be in the making
            stream.wait_stream(self.last_stream)
        self.last_stream = stream
        return stream
