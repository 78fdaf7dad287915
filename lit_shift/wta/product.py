"""The two ways in which a head makes logits of features and rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lit_shift.functional.cosine_linear import cosine_linear, sparse_cosine_linear
from lit_shift.functional.sparse_linear import sparse_linear


class Product(NamedTuple):
    dense: Callable[..., Tensor]  # with the arguments of `F.linear`
    sparse: Callable[..., Tensor]  # with those of `sparse_linear`
    unit_rows: bool  # whether each row is divided by its norm


DOT = Product(F.linear, sparse_linear, False)
COSINE = Product(cosine_linear, sparse_cosine_linear, True)
