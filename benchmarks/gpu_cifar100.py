"""Trains a CIFAR-100 recipe with all of its data on the GPU, and each whole step as a CUDA graph.

python -m benchmarks.gpu_cifar100 CIFAR100_ROOT --out results.json

The batches, their augmentation and the rates are those of `lit-shift fit` with the torch loader,
under bfloat16 autocast, or float16 on a T4. With `--device cpu` it is a rehearsal, without graphs.
"""

import copy
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file
from torch import Tensor

from benchmarks import devices, harness
from lit_shift.cli.recipes import shipped
from lit_shift.data import CIFAR100DataModule
from lit_shift.data.sampling import EpochSampler
from lit_shift.training import Classifier

TEST_BATCH = 500


class ResidentData:
    """Augments a whole epoch at once, on the device."""

    def __init__(self, module: CIFAR100DataModule, seed: int, device: str) -> None:
        self.crop, self.batch_size, self.device = module.transform(), module.batch_size, device
        train, test = module.split("train"), module.split("val")
        self.images, self.labels = train.images.to(device), train.labels.to(device)
        self.sampler = EpochSampler(len(self.labels), True, seed, 1, 0)
        self.steps = math.ceil(len(self.labels) / self.batch_size)
        self.steps -= self.sampler.drops_last(self.batch_size)
        self.test = self._batches(test.images.to(device), None, test.labels.to(device), TEST_BATCH)

    def _batches(
        self, images: Tensor, draws: Tensor | None, labels: Tensor, size: int
    ) -> list[tuple[Tensor, Tensor]]:
        with torch.device(self.device):
            return list(zip(self.crop(images, draws).split(size), labels.split(size), strict=True))

    def epoch(self, number: int) -> list[tuple[Tensor, Tensor]]:
        self.sampler.set_epoch(number)
        order, draws = self.sampler.pairs().to(self.device).unbind(1)
        batches = self._batches(self.images[order], draws, self.labels[order], self.batch_size)
        return batches[: self.steps]


class Trainee:
    """A model and its optimizer, with a graph for each size of batch."""

    def __init__(self, classifier: Classifier, sizes: set[int], device: str) -> None:
        self.settings, self.model = classifier.hparams, classifier.model.to(device)
        half = devices.half_type(device)
        self.in_halves = torch.autocast(device, half, cache_enabled=False)
        self.scaler = torch.amp.GradScaler(device, enabled=half == torch.float16)
        # A graph reads the rate from this tensor.
        self.rate, self.loss_sum = (torch.zeros((), device=device) for _ in range(2))
        options = {key: self.settings[key] for key in ("momentum", "weight_decay")}
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.rate, **options, fused=True)
        initial = copy.deepcopy(self.model.state_dict())
        self.steps = {size: self._prepare(size, device) for size in sizes}
        # Capturing took real steps. A momentum of zero is as good as none.
        self.model.load_state_dict(initial)
        for state in self.optimizer.state.values():
            state["momentum_buffer"].zero_()
        self.loss_sum.zero_()

    def _prepare(self, size: int, device: str) -> tuple[Tensor, Tensor, Callable[[], object]]:
        images = torch.randn(size, 3, 32, 32, device=device)
        labels = torch.randint(self.model.num_classes, (size,), device=device)

        def step() -> None:
            with self.in_halves:
                smoothing = self.settings["label_smoothing"]
                loss = F.cross_entropy(self.model(images), labels, label_smoothing=smoothing)
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            self.loss_sum.add_(loss.detach(), alpha=size)

        step()
        return images, labels, devices.GraphPool().capture(step) if device == "cuda" else step

    def step(self, images: Tensor, labels: Tensor, rate: float) -> None:
        own_images, own_labels, run = self.steps[len(labels)]
        own_images.copy_(images)
        own_labels.copy_(labels)
        self.rate.fill_(rate)
        run()

    @torch.no_grad()
    def accuracy(self, batches: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
        self.model.eval()
        with self.in_halves:
            hits = torch.cat(
                [self.model(x).float().topk(5).indices == y[:, None] for x, y in batches]
            )
        self.model.train()
        return {f"top{k}": round(100 * hits[:, :k].sum().item() / len(hits), 2) for k in (1, 5)}


def train(
    classifier: Classifier,
    data: ResidentData,
    epochs: int,
    test_every: int,
    deadline: float,
    report: Callable[[dict[str, Any]], None],
) -> None:
    """Reports after every `test_every` epochs, and at the last step or the deadline."""
    trainee = Trainee(classifier, {len(labels) for _, labels in data.epoch(0)}, data.device)
    schedule, step, began = classifier.schedule, 0, time.monotonic()
    span = data.steps * (1 if schedule.kind == "epochs" else epochs)
    for epoch in range(epochs):
        trainee.loss_sum.zero_()
        seen = 0
        for images, labels in data.epoch(epoch):
            rate = classifier.hparams["lr"] * schedule.factor(step, span)
            trainee.step(images, labels, rate)
            step, seen = step + 1, seen + len(labels)
            if late := time.monotonic() > deadline:
                break
        if late or (epoch + 1) % test_every == 0 or epoch + 1 == epochs:
            row = {
                "epochs": round(step / data.steps, 2),
                "steps": step,
                "rate": float(f"{rate:.4g}"),
            }
            row |= {"train_loss": round(trainee.loss_sum.item() / seen, 4)}
            row |= trainee.accuracy(data.test)
            report({**row, "seconds": round(time.monotonic() - began, 1)})
        if late:
            return


def main() -> None:
    began, parser = time.monotonic(), harness.parser(__doc__)
    recipes = [name for name in shipped() if name.startswith("cifar100/")]
    parser.add_argument("root", type=Path, help="as for CIFAR100DataModule")
    parser.add_argument("--recipe", choices=recipes, default="cifar100/addressnet_20")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, help="stop then, and record the run as unfinished")
    parser.add_argument("--test-every", type=int, default=10, help="in epochs")
    parser.add_argument("--weights", type=Path, help="a .safetensors file, written at each test")
    args = parser.parse_args()
    recipe = yaml.safe_load(shipped()[args.recipe].read_text("utf-8"))
    if args.test_every < 1:
        parser.error(f"--test-every must be at least 1, got {args.test_every}")
    if (optimizer := recipe["model"].get("optimizer", "sgd")) != "sgd":
        parser.error(f"{args.recipe} uses {optimizer}; only recipes with sgd run here")
    os.environ.setdefault("LIT_SHIFT_BACKEND", "native")
    torch.backends.cudnn.benchmark = True
    seed, epochs = recipe["seed_everything"], recipe["trainer"]["max_epochs"]
    module = CIFAR100DataModule(args.root, **recipe["data"].get("init_args", {}))
    data = ResidentData(module, seed, args.device)
    torch.manual_seed(seed)
    classifier = Classifier(**recipe["model"])
    results: dict[str, Any] = {
        "recipe": args.recipe,
        "backend": os.environ["LIT_SHIFT_BACKEND"],
        "type": str(devices.half_type(args.device)),
        "planned_steps": epochs * data.steps,
        "limit_seconds": args.seconds,
        "finished": False,
        "tests": [],
    }

    def report(row: dict[str, Any]) -> None:
        print(", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
        results["tests"].append(row)
        results["finished"] = row["steps"] == results["planned_steps"]
        devices.write(results, args.device, args.out)
        if args.weights:
            args.weights.parent.mkdir(parents=True, exist_ok=True)
            save_file(classifier.model.state_dict(), args.weights)

    limit = math.inf if args.seconds is None else args.seconds
    train(classifier, data, epochs, args.test_every, began + limit, report)
    if not results["finished"]:
        done = f"{results['tests'][-1]['steps']} of {results['planned_steps']} steps"
        print(f"Unfinished: the limit of {args.seconds:g} s ended the run after {done}.")


if __name__ == "__main__":
    main()
