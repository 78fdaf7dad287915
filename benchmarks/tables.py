"""Draws the tables of the README and the manual from the files in results/.

A page marks a table's place with `<!--table:NAME-->` and `<!--end-->`, where NAME is a key of
`TABLES`. Under each table goes a line that names its files and the hardware that they record.
"""

import json
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
PLACE = re.compile(r"<!--table:(\w+)-->\n.*?<!--end-->", re.S)
# By /proc/cpuinfo's family and model, since virtual machines call them all "AMD EPYC".
PROCESSORS = {("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5"}

Read = Callable[[str], Any]  # from a file's name, without .json, to its content
Rows = Iterator[Sequence[str]]  # the heading comes first
Quartiles = Sequence[float]


class Race(NamedTuple):
    ours: Quartiles
    peer: str
    theirs: Quartiles
    speed_up: Quartiles

    def cells(self) -> list[str]:
        return [number(self.ours[1]), self.peer, number(self.theirs[1]), ratio(self.speed_up)]


def load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def hardware(record: dict[str, Any]) -> str:
    if record.get("gpu", "none") != "none":
        return f"one {record['gpu']}"
    name, threads = record["hardware"]["processor"], record["hardware"]["threads"]
    if isinstance(name, dict):
        name = PROCESSORS.get((name.get("cpu family"), name.get("model")), name.get("model name"))
    return f"{threads} {name} core{'s' * (threads > 1)}"


def number(value: float, digits: int = 3) -> str:
    """To so many significant digits, but whole numbers keep all of theirs."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def times(value: float) -> str:
    return f"{number(value, 2)}×"


def ratio(values: Quartiles) -> str:
    return f"**{times(values[1])}** ({number(values[0])}-{number(values[2])})"


def fastest(ms: dict[str, Quartiles], among: Callable[[str], bool]) -> str:
    return min(filter(among, ms), key=lambda side: ms[side][1])


def head_race(case: dict[str, Any]) -> Race:
    ms = {side: row["ms"] for side, row in case.items()}
    peer = fastest(ms, lambda side: side in ("float32", "bfloat16", "linear_cross_entropy"))
    return Race(ms["hashed"], "`nn.Linear`", ms[peer], case[peer]["hashed_speed_up"])


def step_race(model: dict[str, Any]) -> Race:
    ms = {side: row["ms"] for side, row in model.items()}
    ours = fastest(ms, lambda side: side.startswith("native"))
    peer = fastest(ms, lambda side: not side.startswith("native"))
    return Race(ms[ours], "PyTorch", ms[peer], model[peer]["native_speed_up"])


def latency_race(model: dict[str, Any]) -> Race:
    ms = model["ms"]
    peer = fastest(ms, lambda side: "ours" not in side and "bfloat16" not in side)
    return Race(ms["ours"], peer.partition(":")[0], ms[peer], model["speed_up"])


def headline(read: Read) -> Rows:
    case = read("head_step")["cases"]["adamw_200000"]
    head = head_race(case)
    step = step_race(read("train_step")["models"]["addressnet_20"])
    latency = latency_race(read("latency")["models"]["enhanced_addressnet_a"])
    scan = times(head.theirs[1] / case["scanning"]["ms"][1])
    yield "Work", "Against", "Faster by"
    yield (
        "Training a classifier of 200,000 classes",
        head.peer,
        f"**{times(head.speed_up[1])}**, or up to {scan} where classes look alike",
    )
    yield "Training `addressnet_20`", "Plain PyTorch", f"**{times(step.speed_up[1])}**"
    yield (
        "Running `enhanced_addressnet_a` on one image",
        "The faster of ONNX Runtime and OpenVINO",
        f"**{times(latency.speed_up[1])}**",
    )


def head_step(read: Read) -> Rows:
    cases = read("head_step")["cases"] | read("head_step_more")["cases"]
    labels = {
        "adamw_18000": "18,000 classes",
        "adamw_200000": "200,000 classes",
        "adamw_1000000": "1,000,000 classes",
        "input_gradient": "4,096 × 10,184, batch 256, `HashedSGD`",
        "drop_in": "512 × 100,000, batch 256, in Lightning with torch's AdamW",
        "resnet18_300000": "All of ResNet-18, 300,000 classes, 64 pixels, batch 32",
    }
    yield "Step", "Dense, ms", "Pool, ms", "Faster by", "Scan, ms"
    for name, label in labels.items():
        ours, _, dense, speed_up = head_race(cases[name]).cells()
        scan = cases[name].get("scanning")
        yield label, dense, ours, speed_up, number(scan["ms"][1]) if scan else ""


def head_quality(read: Read) -> Rows:
    def cell(method: dict[str, Any] | None, metric: str) -> str:
        if not method:
            return ""
        seconds = method.get("cpu_seconds", method.get("seconds"))
        return number(method[metric]) + (f" ({seconds:.0f} s)" if seconds else "")

    tasks = {
        "words": ("Next word, perplexity", "perplexity"),
        "purchases": ("Next purchase, NDCG@10", "ndcg@10"),
        "features": ("Stand-in features, top-1", "top1"),
        "features_512": ("The same at width 512", "top1"),
        "mixed": ("Synthetic rivals, top-1", "top1"),
        "changing": ("The same, arriving halfway", "top1"),
        "margin": ("ArcFace on the stand-in, top-1", "top1"),
        "recommender": ("All of SASRec, recall@10", "test/recall"),
        "tags": ("Tags, precision@10", "precision@10"),
    }
    yield "Task", "Dense", "The head", "Sampled softmax"
    for task, (label, metric) in tasks.items():
        methods, sign = read(f"head_{task}")["methods"], -1 if metric == "perplexity" else 1
        dense = methods.get("dense") or read("head_dense")[task]["methods"]["dense"]
        head = methods["head"]
        peers = [row for name, row in methods.items() if re.search("negatives|Partial", name)]
        as_good = [row for row in peers if sign * (row[metric] / dense[metric] - 1) > -0.01]
        peer = min(as_good, key=lambda row: row["seconds"], default=None)
        peer = peer or max(peers, key=lambda row: sign * row[metric], default=None)
        yield label, *(cell(method, metric) for method in (dense, head, peer))
    runs = read("head_finetune")["fine_tuning"]
    yield "All of distilgpt2, perplexity", *(cell(runs[n], "perplexity") for n in runs), ""


def head_search(read: Read) -> Rows:
    yield "Head", "Classes", "Recall", "Batch 1", "Batch 256"
    heads = {name: head for name, head in read("head_search").items() if name != "hardware"}
    for name, head in sorted(heads.items(), key=lambda item: -item[1]["shape"][0]):
        ks = [head[f"k={k}"] for k in (1, 100)]
        recall = min(own["recall"] for key, own in head.items() if key.startswith("k="))
        speeds = [[times(k[f"batch {batch}"]["speed_up"][1]) for k in ks] for batch in (1, 256)]
        yield (
            name,
            f"{head['shape'][0]:,}",
            f"{math.floor(recall * 1e5) / 1e5:.5f}",
            *map(", ".join, speeds),
        )


def network_step(read: Read) -> Rows:
    yield "Network", "Batch", "Ours, ms", "PyTorch, ms", "Faster by", "Memory, ours over theirs"
    for record in map(read, ("train_step", "train_step_wide")):
        for name, model in record["models"].items():
            ours, _, theirs, speed_up = step_race(model).cells()
            least = min(row["peak_mb"] for side, row in model.items() if "native" not in side)
            memory = f"{model['native']['peak_mb'] / least:.0%}"
            yield f"`{name}`", str(record["batch"]), ours, theirs, speed_up, memory


def latency(read: Read) -> Rows:
    yield "Network", "Ours, ms", "Fastest peer", "ms", "Faster by"
    for name, model in read("latency")["models"].items():
        yield f"`{name}`", *latency_race(model).cells()
    model = read("int8_latency")["models"]["Enhanced AddressNet-A"]
    ms = model["ms"]
    peer = fastest(ms, lambda side: "int8" in side and "lit_shift" not in side)
    race = Race(ms["lit_shift, int8"], peer.partition(",")[0], ms[peer], model[f"against {peer}"])
    yield "`enhanced_addressnet_a`, both in int8", *race.cells()


def first_answer(read: Read) -> Rows:
    yield "Program", "ms", "Peak MB"
    for name, row in read("deploy")["start"]["first_answer"].items():
        if "1 threads" not in name:
            label = name if "ONNX" in name else f"Ours, {name.partition(',')[0]}"
            yield label, number(row["ms"][1], 2), number(row["megabytes"][1], 2)


def primitives(read: Read) -> Rows:
    record = read("primitives")
    labels = {
        "shuffle": "Channel shift, against shuffle",
        "padding": "Address shift, against a padded shift",
        "cat": "Shortcut shift, against concatenation",
    }
    yield "Faster by", "One operation", "A network"
    for part, label in labels.items():
        rows = [record[f"{part}, {scope}"] for scope in ("operation", "network")]
        papers = [f" (paper: {row['paper']}×)" if row["paper"] else "" for row in rows]
        yield label, *(times(r["speed_up"][1]) + p for r, p in zip(rows, papers, strict=True))


def finetune(read: Read) -> Rows:
    yield "Network", "Top-1", "Training, s", "Weights, MB", "Latency, ms"
    for name, model in read("finetune")["models"].items():
        seconds = statistics.median(run["seconds"] for run in model["runs"])
        sizes = number(seconds), number(model["megabytes"], 2), number(model["ms"][1])
        yield name, f"{model['top1']:.1%}", *sizes


def gpu(read: Read) -> Rows:
    def hardest(races: list[dict[str, Any]]) -> dict[str, Any]:
        return min(races, key=lambda race: race["speed_up"][1])

    record = read("gpu")
    rows = (
        ("Training `addressnet_20`, batch 128", hardest(record["addressnet_20"]), 2),
        ("Training Enhanced-A, batch 256", hardest(record["enhanced_addressnet_a"]), 2),
        ("Training a 512 × 1,000,000 head, batch 512", record["head"], 10),
        ("Running Enhanced-A, batch 1", record["latency"], 3),
    )
    yield "Work", "Ours, ms", "Peer, ms", "Faster by", "Our target"
    for label, race, target in rows:
        theirs, ours = (number(race["ms"][side][1]) for side in race["compared"])
        verdict = "met" if race["speed_up"][1] >= target else "missed"
        yield label, ours, theirs, f"**{times(race['speed_up'][1])}**", f"{target}×, {verdict}"


def interfaces(read: Read) -> Rows:
    races = [row for row in read("features")["rows"] if row.get("gap")]
    yield "Case", "Work", "Alternative", "We are slower by"
    for row in sorted(races, key=lambda row: -row["gap"])[:3]:
        yield f"`{row['case']}`", row["work"], row["fastest_alternative"], times(row["gap"])


TABLES: dict[str, Callable[[Read], Rows]] = {
    table.__name__: table
    for table in (
        *(headline, head_step, head_quality, head_search, network_step, latency),
        *(first_answer, primitives, finetune, gpu, interfaces),
    )
}


def draw(name: str, page: Path) -> str:
    sources: dict[str, dict[str, None]] = defaultdict(dict)

    def read(file: str) -> Any:
        record = load(file)
        link = f"[{file}]({os.path.relpath(RESULTS / file, page.parent)}.json)"
        sources[f"Measured on {hardware(record)}" if "hardware" in record else "Also"][link] = None
        return record

    heading, *rows = (f"| {' | '.join(row)} |".replace("  ", " ") for row in TABLES[name](read))
    rule = "|---" * (heading.count("|") - 1) + "|"
    caption = " ".join(f"{where}: {', '.join(links)}." for where, links in sources.items())
    return "\n".join([f"<!--table:{name}-->", "", heading, rule, *rows, "", caption, "<!--end-->"])


def redrawn(page: Path) -> str:
    return PLACE.sub(lambda found: draw(found[1], page), page.read_text("utf-8"))
