"""Each example learns a tiny task whose answer is known."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from examples import language_model, recommender, tags


@pytest.fixture
def histories(tmp_path):
    """Each item is followed by the next of forty, whose numbers lie far enough apart to hash."""
    lines = [[user, *((user + step) % 40 * 300 + 1 for step in range(6))] for user in range(1200)]
    (path := tmp_path / "histories.txt").write_text("\n".join(" ".join(map(str, n)) for n in lines))
    return str(path)


def test_the_recommender(histories):
    assert recommender.main([histories, "--epochs", "5"])["test/ndcg"] > 0.8


def test_the_tags(histories):
    assert tags.main([histories])[1] > 0.9


def test_the_language_model(tmp_path):
    words = [f"w{number}" for number in range(16_384)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    GPT2LMHeadModel(
        GPT2Config(vocab_size=len(words), n_embd=64, n_layer=1, n_head=2)
    ).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(" ".join(words[:10] * 60))
    options = {"model": tmp_path, "prompt": "w2", "steps": 40, "context": 16, "lr": 0.01}
    result = language_model.main([str(text), *(f"--{k}={v}" for k, v in options.items())])
    assert result["perplexity"] < 2 and result["text"].startswith("w2 w3 w4 w5")
