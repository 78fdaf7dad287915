"""Fine-tunes distilgpt2 through Hugging Face's Trainer, with the dense layer and with the head.

python -m benchmarks.head.finetune TRAIN.txt HELD_OUT.txt

First it compares the loss of a training-mode call with the exact loss of the same tokens, with
dropout off. Then each variant trains on the same batches from one seed. Perplexities are exact.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from benchmarks.common import harness
from lit_shift import swap_head

NAME = "distilbert/distilgpt2"
# The head's settings. None leaves the dense layer.
VARIANTS: dict[str, dict[str, Any] | None] = {
    "dense": None,
    "hashed": {},
    "unsampled": {"num_sampled": 0},
}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def sequences(path: Path, count: int, context: int) -> Tensor:
    """[count, context] tokens, drawn from all over the text."""
    text = " ".join(path.read_text(encoding="utf-8").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    if len(tokens) < count * context:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and {count * context} are needed")
    rows = tokens.unfold(0, context, context)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def load(variant: str, **config: float) -> Any:
    model, settings = AutoModelForCausalLM.from_pretrained(NAME, **config), VARIANTS[variant]
    return model if settings is None else swap_head(model, **settings)


def mean_loss(model: Any, rows: Tensor, batch_size: int) -> float:
    batches = rows.split(batch_size)
    with torch.set_grad_enabled(model.training):  # a loss without gradients is exact
        return sum(model(x, labels=x).loss.item() * len(x) for x in batches) / len(rows)


def samples_seen(model: Any) -> int:
    return getattr(model.lm_head, "samples_seen", 0)


def fine_tune(variant: str, train: Tensor, held_out: Tensor, args: argparse.Namespace) -> dict:
    model = load(variant)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.lr,
            seed=args.seed,
            bf16=args.precision == "bf16",
            use_cpu=True,
            logging_steps=max(args.steps // 10, 1),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in train]
        trainer = Trainer(model, arguments, train_dataset=data)
        began = harness.clock()
        logged = trainer.train().training_loss
        seconds = harness.clock() - began
    # Without this, the model would stay under autocast.
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
    return {
        "perplexity": math.exp(mean_loss(model, held_out, args.batch_size)),
        "logged_loss": logged,
        "logged_losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "seconds": round(seconds, 1),
        "samples_seen": samples_seen(model),
        "settings": getattr(model.lm_head, "settings", None),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--held-out-sequences", type=int, default=48)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["bf16", "float32"], default="bf16")
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    train = sequences(args.train, args.steps * args.batch_size, args.context)
    held_out = sequences(args.held_out, args.held_out_sequences, args.context)

    exact, losses = mean_loss(load("dense").eval(), held_out, args.batch_size), {}
    print(f"exact loss {exact:.4f}, perplexity {math.exp(exact):.2f}")
    for name in (name for name in args.variants if name != "dense"):
        model = load(name, **NO_DROPOUT).train()
        loss = mean_loss(model, held_out, args.batch_size)
        losses[name] = {"loss": loss, "error": loss - exact, "samples_seen": samples_seen(model)}
        print(name, losses[name])

    runs = {name: fine_tune(name, train, held_out, args) for name in args.variants}
    for name, run in runs.items():
        if "dense" in runs:
            run["perplexity_over_dense"] = run["perplexity"] / runs["dense"]["perplexity"]
        print(name, run)
    options = {key: value for key, value in vars(args).items() if not isinstance(value, Path)}
    results = {
        "options": {**options, "train": args.train.name, "held_out": args.held_out.name},
        "tokens": {"train": train.numel(), "held_out": held_out.numel()},
        "before": {"loss": exact, "perplexity": math.exp(exact)},
        "training_mode": losses,
        "fine_tuning": runs,
    }
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
