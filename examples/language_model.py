"""Fine-tunes a Hugging Face language model on a text file, and writes with it.

    python examples/language_model.py TEXT.txt --prompt "The ship was"

`swap_head` is the only line that is ours. `--dense` leaves it out, to compare.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import lit_shift


def main(argv: list[str] | None = None) -> dict:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dense", action="store_true")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, args.context, args.context)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    held_out = min(len(samples) // 10 + 1, 48)

    model = AutoModelForCausalLM.from_pretrained(args.model)
    if not args.dense:
        # The loss is hashed in training. With exact_eval=False, `generate` searches too.
        lit_shift.swap_head(model, exact_eval=False)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            model, arguments, train_dataset=samples[:-held_out], eval_dataset=samples[-held_out:]
        )
        seconds = trainer.train().metrics["train_runtime"]
        perplexity = math.exp(trainer.evaluate()["eval_loss"])  # which is exact
    print(f"Trained in {seconds:.0f} s, to a held-out perplexity of {perplexity:.1f}")

    prompt = tokenizer(args.prompt, return_tensors="pt").to(model.device)
    written = model.eval().generate(**prompt, max_new_tokens=40, repetition_penalty=1.2)
    text = tokenizer.decode(written[0])
    print(text)
    return {"perplexity": perplexity, "text": text}


if __name__ == "__main__":
    main()
