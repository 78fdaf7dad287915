"""A hashed head in the place of a 1×1 convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.logits import head_logits, is_plain


class ConvHead(WTAHashHead):
    """The weight keeps its shape, and `forward` takes NCHW."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if not is_plain(self, self.channels_last(input)):
                return head_logits(self, self.channels_last(input), class_dim=-3)
        return F.conv2d(input, self.weight, self.bias)

    def channels_last(self, x: Tensor) -> Tensor:
        return x.movedim(-3, -1)

    def to_linear(self) -> nn.Module:
        conv = nn.Conv2d(self.in_features, self.num_classes, 1, device="meta")
        conv.weight, conv.bias = self.weight, self.bias
        return conv.train(self.training)
