"""With `exact_eval=False`, decoding searches, and writes what the dense layer does."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lit_shift
from tests.support import assert_near, examples
from tests.wta.searching import CLASSES, WIDTH, indexed, trained

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture
def built(monkeypatch):
    """Gets an entry whenever a pass computes all its logits."""
    passes, logits = [], lit_shift.wta.logits.ForwardPass.logits
    counting = lambda self, *reader: (passes.append(None), logits(self, *reader))[1]  # noqa: E731
    monkeypatch.setattr(lit_shift.wta.logits.ForwardPass, "logits", counting)
    return passes


def penalised(z):
    seen = z.topk(2).indices.repeat(1, 2)
    return z.scatter(1, seen, z.gather(1, seen) / 3)


def top_k(z):
    return z.masked_fill(z < z.topk(7).values[:, -1:], -torch.inf)


def written(z):
    z = z.clone()
    z[:, 9] = 50
    return z


EDITS = {
    "penalised": penalised,
    "padded": lambda z: penalised(F.pad(z, (0, 1)))[..., :-1],
    "wider": lambda z: F.pad(z, (0, 2), value=3.0),
    "raised": lambda z: z.scatter(1, torch.tensor([[5], [6], [5]])[: len(z)], 9.0),
    "nan": lambda z: z.scatter(1, torch.tensor([[8]]), torch.nan),
    "forbidden": lambda z: torch.where(torch.arange(z.size(1)) % 7 == 0, -torch.inf, z),
    "top k": top_k,
    "below": lambda z: z.masked_fill(z < z.topk(3).values[:, -1:] - 0.5, -9.0),
    "cooled": lambda z: z / 0.7,
    "negated": lambda z: z * -2,
    "capped": lambda z: (z / 30).tanh() * 30,
    "shifted": lambda z: z + torch.arange(z.size(1)).cos(),
    "copied": lambda z: z.clone(),
    "cut": lambda z: z[:, 1:],
    "rows": lambda z: z[-2:],
    "written": written,
}


@pytest.fixture(scope="module")
def head_and_features():
    torch.manual_seed(0)
    head, x = trained(3, exact_eval=False)
    return indexed(head, x), x


@examples(150)
@given(names=st.lists(st.sampled_from(sorted(EDITS)), max_size=4), in_inference=st.booleans())
def test_any_edits_give_the_dense_layers_results(head_and_features, names, in_inference):
    (head, x), results = head_and_features, []
    with torch.inference_mode() if in_inference else torch.no_grad():
        for z in (head(x), F.linear(x, head.weight, head.bias)):
            for name in names:
                z = EDITS[name](z)
            results.append((z.argmax(1), z.topk(3).values, z.max(-1).values, z + 0))
    torch.testing.assert_close(*results, equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["copied", "cooled", "capped", "shifted"])
@torch.no_grad()
def test_the_values_that_a_search_gave_are_those_of_all_logits(name, dtype):
    head, x = trained(24, exact_eval=False)
    head.bias -= 40
    head, x = indexed(head.to(dtype), x.to(dtype)), x.to(dtype)
    for row in x.split(1):
        z = EDITS[name](head(row).float())
        first, (values, classes) = z.gather(1, torch.tensor([[3]])), z.topk(2)
        assert torch.equal((z + 0).gather(1, classes), values) and (z + 0)[0, 3] == first
        assert (z == values[:, :1]).any()


@torch.no_grad()
def test_a_search_does_not_read_a_weight_that_has_changed_since():
    head, x = trained(2, exact_eval=False)
    z = indexed(head, x)(x)
    head.weight.data.normal_()
    with pytest.raises(ValueError, match="weight was written to"):
        z.argmax(1)


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    shape = {"vocab_size": CLASSES, "n_layer": 1, "n_head": 2, "n_embd": WIDTH}
    config = transformers.GPT2Config(**shape, initializer_range=0.3, bos_token_id=0, eos_token_id=1)
    dense = transformers.GPT2LMHeadModel(config).eval()
    searched = lit_shift.swap_head(copy.deepcopy(dense), exact_eval=False)
    indexed(searched.lm_head, torch.randn(8, WIDTH))
    return dense, searched


@pytest.mark.parametrize(
    ("options", "is_searched"),
    [
        ({}, True),
        ({"repetition_penalty": 1.5, "min_new_tokens": 4, "suppress_tokens": [3, 9]}, True),
        ({"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.2, "top_p": 0.9}, True),
        ({"do_sample": True, "top_k": 0}, False),
        ({"num_beams": 3}, False),
        ({"no_repeat_ngram_size": 2, "bad_words_ids": [[5]]}, None),
    ],
)
def test_generate_writes_the_dense_models_text(models, options, is_searched, built):
    texts, prompt = [], torch.tensor([[4, 5, 6], [7, 8, 9]])
    for model in models:
        torch.manual_seed(0)
        texts.append(model.generate(prompt, max_new_tokens=12, pad_token_id=0, **options))
    assert torch.equal(*texts) and is_searched in (None, not built)


def test_the_scores_that_generate_keeps_are_exact(models):
    options = {"max_new_tokens": 3, "pad_token_id": 0, "repetition_penalty": 2.0}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    assert_near(*(torch.stack(m.generate(torch.tensor([[4]]), **options).scores) for m in models))
