"""Trains CIFAR-100 recipes side by side, with the data on the GPU and each step as a CUDA graph.

python -m benchmarks.gpu.cifar100 CIFAR100_ROOT cifar100/addressnet_20 --out results.json

The batches, their augmentation and the rates are those of `lit-shift fit` with the torch loader,
under bfloat16 autocast, or float16 on a T4. With `--device cpu` it is a rehearsal, without graphs.
"""

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file
from timm.optim import param_groups_weight_decay
from torch import Tensor

from benchmarks.common import devices, harness
from lit_shift.cli.recipes import shipped
from lit_shift.data import CIFAR100DataModule
from lit_shift.data.sampling import EpochSampler
from lit_shift.training import Classifier, muon

TEST_BATCH = 500
OPTIMIZERS = ("sgd", "momentum", muon.NAME)


class ResidentData:
    """Augments a whole epoch at once, on the device.

    With `hold_out`, every fifth training image is scored in place of the test set.
    """

    def __init__(
        self, module: CIFAR100DataModule, seed: int, device: str, hold_out: bool = False
    ) -> None:
        self.crop, self.batch_size, self.device = module.transform(), module.batch_size, device
        train, test = ((own.images, own.labels) for own in map(module.split, ("train", "val")))
        if hold_out:
            fifth = torch.arange(len(train[1])) % 5 == 0
            train, test = ([each[chosen] for each in train] for chosen in (~fifth, fifth))
        self.images, self.labels = (each.to(device) for each in train)
        self.sampler = EpochSampler(len(self.labels), True, seed, 1, 0)
        self.steps = math.ceil(len(self.labels) / self.batch_size)
        self.steps -= self.sampler.drops_last(self.batch_size)
        self.test = self._batches(test[0].to(device), None, test[1].to(device), TEST_BATCH)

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
        self.schedule, self.optimizer = classifier.schedule, self._optimizer()
        self.graphs = devices.GraphPool() if device == "cuda" else None
        initial = copy.deepcopy(self.model.state_dict())
        self.steps = {size: self._prepare(size, device) for size in sizes}
        # Capturing took real steps. A state of zeros is as good as none.
        self.model.load_state_dict(initial)
        for state in self.optimizer.state.values():
            torch._foreach_zero_(list(state.values()))
        self.loss_sum.zero_()

    def _optimizer(self) -> torch.optim.Optimizer:
        """`Classifier`'s, in a form that a graph can hold."""
        name, momentum, decay = (
            self.settings[k] for k in ("optimizer", "momentum", "weight_decay")
        )
        if name == muon.NAME:
            return muon.GroupedMuon(self.model, self.rate, momentum, decay)
        every = self.model.parameters()
        params = every if name == "sgd" else param_groups_weight_decay(self.model, decay)
        return torch.optim.SGD(params, self.rate, momentum, weight_decay=decay, fused=True)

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
        return images, labels, self.graphs.capture(step) if self.graphs else step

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
    trainee: Trainee, data: ResidentData, epochs: int, test_every: int, deadline: float
) -> Iterator[dict[str, Any]]:
    """Gives a row after every `test_every` epochs, and at the last step or the deadline."""
    schedule, step, began = trainee.schedule, 0, time.monotonic()
    span = data.steps * (1 if schedule.kind == "epochs" else epochs)
    for epoch in range(epochs):
        trainee.loss_sum.zero_()
        seen = 0
        for images, labels in data.epoch(epoch):
            rate = trainee.settings["lr"] * schedule.factor(step, span)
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
            yield {**row, "seconds": round(time.monotonic() - began, 1)}
        if late:
            return


def read_recipe(name: str) -> dict[str, Any]:
    recipe = yaml.safe_load((shipped().get(name) or Path(name)).read_text("utf-8"))
    settings = recipe["model"] | recipe["data"].get("init_args", {})
    if settings.get("optimizer", "sgd") not in OPTIMIZERS:
        raise SystemExit(f"{name} uses {settings['optimizer']}; only {OPTIMIZERS} run here")
    for key in ("mixup_alpha", "cutmix_alpha", "ema_decay", "crop_scale", "augment_policy"):
        if settings.get(key):
            raise SystemExit(f"{name} sets {key}, which only `lit-shift fit` follows")
    return recipe


def main() -> None:
    began, parser = time.monotonic(), harness.parser(__doc__)
    parser.add_argument("root", type=Path, help="as for CIFAR100DataModule")
    parser.add_argument("recipes", nargs="+", help="names from `lit-shift recipes`, or YAML files")
    parser.add_argument("--hold-out", nargs="+", default=[], help="those that are being tuned")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then stop, unfinished")
    parser.add_argument("--test-every", type=int, default=10, help="in epochs")
    parser.add_argument("--weights", type=Path, help="a folder, written at each test")
    args = parser.parse_args()
    if args.test_every < 1:
        parser.error(f"--test-every must be at least 1, got {args.test_every}")
    if odd := set(args.hold_out) - set(args.recipes):
        parser.error(f"--hold-out names {', '.join(odd)}, which is not among the recipes")
    os.environ.setdefault("LIT_SHIFT_BACKEND", "native")
    runs, results, lock = {}, {}, threading.Lock()
    for name in args.recipes:  # a graph is captured while nothing else runs
        recipe, held = read_recipe(name), name in args.hold_out
        seed, epochs = recipe["seed_everything"], recipe["trainer"]["max_epochs"]
        module = CIFAR100DataModule(args.root, **recipe["data"].get("init_args", {}))
        data = ResidentData(module, seed, args.device, held)
        torch.manual_seed(seed)
        sizes = {len(labels) for _, labels in data.epoch(0)}
        runs[name] = Trainee(Classifier(**recipe["model"]), sizes, args.device), data, epochs
        results[name] = {
            "recipe": recipe,
            "scored_on": "held-out training images" if held else "the test set",
            "backend": os.environ["LIT_SHIFT_BACKEND"],
            "type": str(devices.half_type(args.device)),
            "planned_steps": epochs * data.steps,
            "finished": False,
            "tests": [],
        }
    torch.get_device_module(args.device).synchronize()

    def follow(name: str) -> None:
        trainee, result = runs[name][0], results[name]
        if trainee.graphs:
            torch.cuda.set_stream(trainee.graphs.stream)
        for row in train(*runs[name], args.test_every, began + args.seconds):
            if args.weights:
                args.weights.mkdir(parents=True, exist_ok=True)
                path = args.weights / f"{Path(name).stem}.safetensors"
                save_file(trainee.model.state_dict(), path)
            with lock:
                print(name, ", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
                result["tests"].append(row)
                result["finished"] = row["steps"] == result["planned_steps"]
                devices.write(results, args.device, args.out)
        if not result["finished"]:
            print(f"{name} is unfinished: {row['steps']} of {result['planned_steps']} steps")

    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(follow, runs))


if __name__ == "__main__":
    main()
