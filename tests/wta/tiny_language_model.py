"""A model with Hugging Face's conventions. A stored pickle refers to it by this name."""

import torch.nn.functional as F
from torch import nn


class TinyLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(12, 8), nn.Linear(8, 12)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, tokens, labels=None):
        logits = self.lm_head(self.embedding(tokens))
        return F.cross_entropy(logits, labels), logits
