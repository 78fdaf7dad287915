"""Races Hugging Face's `generate` of distilgpt2, with and without `exact_eval=False`.

python -m benchmarks.head.generate

The timed rounds follow as many untimed ones as it takes the head to build its index.
"""

import copy
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_shift
from benchmarks.common import harness

NAME, TOKENS = "distilbert/distilgpt2", 64
PROMPT = "The old lighthouse keeper had one rule, and he told it to everyone who came:"
DECODINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "repetition penalty": {"repetition_penalty": 1.3},
    "top-k sampling": {"do_sample": True, "top_k": 50, "temperature": 0.8},
    "beam search": {"num_beams": 4},
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    dense = AutoModelForCausalLM.from_pretrained(NAME).eval()
    models = {"dense": dense, "searched": copy.deepcopy(dense)}
    lit_shift.swap_head(models["searched"], exact_eval=False)
    prompt = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")

    def generate(model: Any, **options: Any) -> list[int]:
        torch.manual_seed(0)
        length = {"max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(**prompt, **length, **options)[0].tolist()

    results: dict[str, Any] = {"tokens_before_the_index": 0}
    while not models["searched"].lm_head.searcher.index:
        generate(models["searched"])
        results["tokens_before_the_index"] += TOKENS
    for name, options in DECODINGS.items():
        sides = {side: partial(generate, model, **options) for side, model in models.items()}
        times = harness.race(sides, args.rounds)
        if sides["dense"]() != sides["searched"]():
            raise SystemExit(f"under {name} the two models write different texts")
        rates = {
            s: harness.quartiles([1e3 * TOKENS / ms for ms in own]) for s, own in times.items()
        }
        results[name] = {"tokens_per_second": rates, "speed_up": harness.speed_up(*times.values())}
        print(name, results[name], flush=True)
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
