"""Trains briefly on photos, then counts those whose class depends on how the model is used.

python -m benchmarks.inference.served PHOTOS [--models NAME ...]

PHOTOS has train/ and val/. A name with a tag, such as resnet18.a1_in1k, starts pretrained.
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
from lightning.pytorch import Callback
from PIL import Image
from torchvision import transforms

from benchmarks.common import harness
from lit_shift.cli.main import main as lit_shift
from lit_shift.data import folders
from lit_shift.inference import Predictor

TIE = 1e-4  # between the two highest probabilities


class Keep(Callback):
    """Saves the probabilities of the latest validation."""

    def __init__(self, path: str) -> None:
        self.path, self.batches = path, []

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.batches.clear()
        self.hook = module.register_forward_hook(lambda *call: self.batches.append(call[2]))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.hook.remove()
        torch.save(torch.cat(self.batches).softmax(1), self.path)


def keeping(path: Path) -> list[str]:
    return [
        "--trainer.callbacks=benchmarks.inference.served.Keep",
        f"--trainer.callbacks.path={path}",
    ]


@torch.no_grad()
def in_timm(folder: Path, photos: list[Path]) -> torch.Tensor:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.cat([model(transform(Image.open(p).convert("RGB"))[None]) for p in photos])


def in_onnx(file: Path, photos: list[Path]) -> torch.Tensor:
    """From the record alone, as docs/serving.md describes it."""
    session = onnxruntime.InferenceSession(file)
    record = json.loads(session.get_modelmeta().custom_metadata_map["lit_shift"])
    size = record["image_size"] if record["crop_mode"] == "center" else [record["image_size"]] * 2
    steps = transforms.Compose(
        [
            transforms.Resize(size, transforms.InterpolationMode(record["interpolation"])),
            transforms.CenterCrop(record["crop_size"]),
            transforms.ToTensor(),
            transforms.Normalize(record["mean"], record["std"]),
        ]
    )
    inputs = (steps(Image.open(path).convert("RGB"))[None].numpy() for path in photos)
    return torch.from_numpy(np.concatenate([session.run(None, {"input": x})[0] for x in inputs]))


def printed(checkpoint: Path, root: Path, classes: list[str]) -> torch.Tensor:
    with contextlib.redirect_stdout(text := io.StringIO()):
        lit_shift(["predict", str(checkpoint), str(root), "--json", f"--top={len(classes)}"])
    lines = map(json.loads, text.getvalue().splitlines())
    return torch.tensor([[line["top"][name] for name in classes] for line in lines])


def compare(root: Path, name: str, loader: str, extra: list[str], work: Path) -> dict[str, Any]:
    common = [f"--data.loader={loader}", f"--trainer.default_root_dir={work}"]
    common += ["--trainer.enable_progress_bar=false"]
    start = {"pretrained": "." in name or ":" in name}
    model = [f"--model.name={name}", f"--model.model_kwargs={json.dumps(start)}"]
    recipe = ["--config=finetune/folders", f"--data.root={root}", "--trainer.max_epochs=1"]
    lit_shift(["fit", *recipe, *model, *common, *keeping(work / "fit.pt"), *extra])
    last = work / "version_0/checkpoints/last.ckpt"
    lit_shift(["validate", f"--ckpt_path={last}", *common, *keeping(work / "validate.pt")])
    for out in ("folder", "model.onnx"):
        lit_shift(["export", str(last), str(work / out)])
    predictor, photos = Predictor(last), [*folders.image_files(root / "val")]
    reported = torch.load(work / "fit.pt")
    served = {
        "validate": torch.load(work / "validate.pt"),
        "predict": printed(last, root / "val", predictor.classes),
        "Predictor": predictor.probabilities(photos),
        "timm": in_timm(work / "folder", photos).softmax(1),
        "onnx": in_onnx(work / "model.onnx", photos).softmax(1),
    }
    labels = torch.tensor([predictor.classes.index(path.parent.name) for path in photos])
    best, first, second = reported.argmax(1), *reported.topk(2).values.T
    return {
        "record": torch.load(last)["lit_shift"]["data"],
        "photos": len(photos),
        "top1": round((best == labels).float().mean().item(), 4),
        "ties": int((first - second < TIE).sum()),
        "other_class": {way: int((p.argmax(1) != best).sum()) for way, p in served.items()},
        "largest_difference": max((p - reported).abs().max().item() for p in served.values()),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=["addressnet_20", "resnet18.a1_in1k"])
    args, extra = parser.parse_known_args()  # the others go to `lit-shift fit`
    results = {}
    for name in args.models:
        small = ["--data.image_size=36", "--data.crop_size=32"] if name == "addressnet_20" else []
        for loader in ("torch", "ffcv"):
            with tempfile.TemporaryDirectory() as work:
                found = compare(args.photos, name, loader, [*small, *extra], Path(work))
            results[f"{name}, {loader}"] = found
            print(name, loader, found)
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
