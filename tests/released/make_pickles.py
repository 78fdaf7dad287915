"""Wrote tests/wta/pickles/dc8c57b.pt: heads, optimizers and a language model, pickled whole.

Run it only at that commit: python -m tests.released.make_pickles
"""

import torch
from torch import nn

from lit_shift import HashedAdamW, HashedSGD, swap_head
from tests.support import ROOT
from tests.wta.tiny_language_model import TinyLanguageModel

torch.manual_seed(0)
x, y = torch.randn(3, 8), torch.arange(3)
linear = swap_head(nn.Sequential(nn.Linear(8, 12)), num_active=4, seed=3)
cosine = swap_head(nn.Sequential(nn.Linear(8, 12)), cosine=True, scale=4, num_active=6)
saved = {"x": x, "linear": linear, "cosine": cosine}
saved["conv"] = swap_head(nn.Sequential(nn.Conv2d(8, 12, 1)), num_active=4)
saved["language"] = swap_head(TinyLanguageModel(), num_active=4)
saved["optimizer"], saved["cosine_optimizer"] = HashedAdamW(linear), HashedSGD(cosine, 0.1, 0.9)
for model, optimizer in ((linear, saved["optimizer"]), (cosine, saved["cosine_optimizer"])):
    model[0].loss(x, y).backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    saved |= {"settings": linear[0].settings, "topk": linear[0].topk(x, 2)}
    saved |= {"cosine_settings": cosine[0].settings, "cosines": cosine(x)}
torch.save(saved, ROOT / "tests/wta/pickles/dc8c57b.pt")
