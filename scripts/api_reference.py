"""Writes docs/api.md from the docstrings of the public names. `make docs` runs it."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
# The names in each one's `__all__` are public. Of their methods, only those listed here are.
MODULES = ("lit_shift", "lit_shift.inference", "lit_shift.training", "lit_shift.data")
METHODS = {
    "WTAHashHead": (
        "forward loss multilabel_loss active_logits topk calibrate configure rehash "
        "add_classes from_linear to_linear"
    ),
    "ShiftConv2d": "forward",
    "Classifier": "compute_loss",
    "Predictor": "__call__ probabilities embeddings",
}
INTRODUCTION = """\
<!-- Made from the docstrings by `make docs`. Edit those, and not this file. -->

# API reference

Every public call. [The models](models.md) come from `timm.create_model`, and `lit-shift --help`
has the commands.
"""
CONFIG = {
    "members": False,
    "inherited_members": False,
    "summary": False,
    "show_bases": False,
    "line_length": 10**6,  # or else the result depends on whether Black is installed
}


def _method(owner: griffe.Class, name: str) -> griffe.Object:
    """A class may take a method from another module, as in `loss = softmax.loss`."""
    member = owner[name]
    if member.is_attribute:
        member = owner.modules_collection[member.value.canonical_path]
        member.parent = owner
        member.parameters[0].name = "self"
    return member


def public_calls() -> Iterator[tuple[str, griffe.Object]]:
    """Each public name and its definition. A class is followed by its methods."""
    package = griffe.load("lit_shift", search_paths=[ROOT], docstring_parser="google")
    seen = set()
    for path in MODULES:
        module = package.modules_collection[path]
        for name in module.exports:
            definition = module[name].final_target
            if definition.is_module:  # a function hides the file of the same name
                definition = definition[name]
            if definition.path not in seen:
                seen.add(definition.path)
                yield f"{path}.{name}", definition
                for method in METHODS.get(name, "").split():
                    yield f"{name}.{method}", _method(definition, method)


def _section(name: str, definition: griffe.Object) -> str:
    text = griffe2md.render_object_docs(definition, CONFIG)
    heading = "###" if definition.parent.is_class else "##"
    text = f"{heading} {name}\n\n" + text.strip().partition("\n")[2].strip()
    # Types link to sections that this page does not have.
    text = re.sub(r"\[([^\[\]]+)\]\(#[^)]*\)", r"\1", text)
    text = re.sub(r"<code>(.*?)</code>", r"`\1`", text)
    text = text.replace("- ****", r"- **\*\*")  # as in **settings
    # Blocks marked `python` are examples, which the tests run.
    return re.sub(r"```python\n(.*)\n+```", lambda found: _signature(found[1]), text, count=1)


def _signature(line: str) -> str:
    lines = textwrap.wrap(line, 96, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(["```py", *lines, "```"])


def render() -> str:
    calls = dict(public_calls())
    contents = ["| Module | Names |", "|---|---|"]
    for module in MODULES:
        names = [name for name in calls if name.rpartition(".")[0] == module]
        links = [f"[`{n.rpartition('.')[2]}`](#{n.replace('.', '').lower()})" for n in names]
        contents += [f"| `{module}` | {', '.join(links)} |"] if links else []
    sections = [_section(*call) for call in calls.items()]
    page = "\n\n".join([INTRODUCTION, "\n".join(contents), *sections])
    return re.sub(r"\n{3,}", "\n\n", page) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
