"""Saves trained classifiers of several kinds, each with features that reach it, for `search`.

python -m benchmarks.head.trained_heads FOLDER --text TEXT --purchases PAIRS --images CIFAR100_ROOT

Whisper's speech is the text as espeak-ng reads it. A head that is in FOLDER already is left there.
"""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor, nn

import lit_shift
from benchmarks.common import harness
from benchmarks.head import tasks
from lit_shift.data import CIFAR100DataModule

ROWS, WORDS = 4096, 40  # of features; and of the text in one pass


def _passages(path: Path) -> list[str]:
    words = [w for w in path.read_text("utf-8").split() if w != "<unk>" and "@" not in w]
    return [" ".join(words[first : first + WORDS]) for first in range(0, len(words), WORDS)]


def _of_model(model: Any, call: Callable[[str], Any], text: Path) -> tuple[nn.Linear, Tensor]:
    rows: list[Tensor] = []
    layer = model.eval().get_output_embeddings()
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].flatten(0, -2)))
    passages = iter(_passages(text))
    with torch.no_grad():
        while sum(map(len, rows)) < ROWS:
            call(next(passages))
    return layer, torch.cat(rows)


def language(name: str, kind: str, args: Any) -> tuple[nn.Linear, Tensor]:
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def call(passage: str) -> None:
        if kind == "Seq2SeqLM":
            passage = f"translate English to German: {passage}"
            model.generate(tokenizer(passage, return_tensors="pt").input_ids, max_new_tokens=80)
        else:
            model(tokenizer(passage, return_tensors="pt").input_ids)

    return _of_model(model, call, args.text)


def speech(name: str, args: Any) -> tuple[nn.Linear, Tensor]:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")

    def call(passage: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            subprocess.run(["espeak-ng", "-w", file.name], input=passage.encode(), check=True)
            rate, samples = wavfile.read(file.name)
        sound = resample_poly(samples / np.float32(2**15), 16_000, rate)
        model(**processor(audio=sound, sampling_rate=16_000, text=passage, return_tensors="pt"))

    return _of_model(model, call, args.text)


def _train(body: nn.Module, head: Any, split: tasks.Split, epochs: int, **options: float) -> None:
    optimizer = lit_shift.HashedAdamW(nn.Sequential(body, head), **options)
    batches = [each for _ in range(epochs) for each in torch.randperm(len(split[1])).split(1024)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        head.loss(body(split[0][rows]), split[1][rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    body.eval()


def recommender(args: Any) -> tuple[nn.Linear, Tensor]:
    task = tasks.purchases(args.purchases)
    body = nn.Sequential(task.body(), nn.Linear(task.width, 64))
    head = lit_shift.WTAHashHead(64, task.classes)
    _train(body, head, task.train, 3, **task.options)
    return head, body(task.test[0][:ROWS])


def identities(args: Any) -> tuple[nn.Linear, Tensor]:
    """Each of 20,000 images is a class, known from its crops, as a face is from its photos."""
    data = CIFAR100DataModule(args.images)
    images, crop = data.load("train").images[torch.randperm(50_000)[:20_000]], data.transform()
    model = timm.create_model("addressnet_20.short_cifar100", pretrained=True, num_classes=0)
    backbone = lit_shift.optimize_for_inference(model)
    views = [backbone(crop(images, torch.randint(1 << 30, [len(images)]))) for _ in range(4)]
    hidden = nn.BatchNorm1d(96), nn.Linear(96, 512), nn.ReLU(), nn.Linear(512, 256)
    body = nn.Sequential(*hidden, nn.BatchNorm1d(256))
    head = lit_shift.CosineHashHead(256, len(images), scale=32, arc_margin=0.2)
    _train(body, head, (torch.cat(views[1:]), torch.arange(len(images)).repeat(3)), 8, lr=0.01)
    return head, body(views[0][:ROWS])


HEADS = {
    "distilgpt2": partial(language, "distilbert/distilgpt2", "CausalLM"),
    "SmolLM2-135M": partial(language, "HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
    "t5-small": partial(language, "google-t5/t5-small", "Seq2SeqLM"),
    "recommender": recommender,
    "cosines": identities,
    "whisper-tiny": partial(speech, "openai/whisper-tiny"),
    "xlm-roberta-base": partial(language, "FacebookAI/xlm-roberta-base", "MaskedLM"),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("text", "purchases", "images"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, make in HEADS.items():
        if not (path := args.folder / f"{name}.pt").exists():
            torch.manual_seed(0)
            layer, features = make(args)
            state = {key: value.clone() for key, value in layer.state_dict().items()}
            stored = {"state": state, "features": features.detach()[:ROWS].clone()}
            torch.save({**stored, "cosine": isinstance(layer, lit_shift.CosineHashHead)}, path)
            print(name, list(layer.weight.shape), flush=True)


if __name__ == "__main__":
    main()
