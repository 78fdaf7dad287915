"""`topk` along long rows, which a CPU's own takes one value at a time."""

import torch
from torch import Tensor

GROUP, LEAST_LOGITS, LEAST_GROUPS_PER_BEST = 16, 1 << 16, 16


def highest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(k)`. The k highest lie in the k groups whose maxima are highest."""
    if logits.numel() < LEAST_LOGITS or not logits.is_cpu:
        return logits.topk(k)
    groups, rest = divmod(classes := logits.size(-1), GROUP)
    if groups < LEAST_GROUPS_PER_BEST * k:
        return logits.topk(k)
    # Class n is in group n % groups, so that the maxima are taken on whole vectors.
    maxima = logits.detach()[..., : classes - rest].unflatten(-1, (GROUP, groups)).amax(-2)
    chosen = maxima.topk(k, sorted=False).indices
    members = chosen[..., None, :] + torch.arange(0, classes - rest, groups, device="cpu")[:, None]
    left = torch.arange(classes - rest, classes, device="cpu").expand(*chosen.shape[:-1], -1)
    candidates = torch.cat([members.flatten(-2), left], -1)
    values, places = logits.gather(-1, candidates).topk(k)
    return torch.return_types.topk((values, candidates.gather(-1, places)))
