"""`lit-shift recipes`: lists the shipped recipes, which `--config` takes by name."""

import argparse
import re
import warnings
from pathlib import Path

import yaml

from lit_shift._bundled import bundled
from lit_shift._errors import InputError


def shipped() -> dict[str, Path]:
    root = bundled("recipes")
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in sorted(root.rglob("*.yaml"))}


def run(options: argparse.Namespace) -> None:
    recipes = shipped()
    for name, path in recipes.items():
        summary = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:{max(map(len, recipes))}}  {summary}")


def _check_number(path: Path, node: yaml.ScalarNode) -> None:
    """YAML reads 010 as 8, [32,000] as two numbers, and 1:30 as 90."""
    if node.tag.endswith(":int") and ":" in node.value:
        raise InputError(
            f"{path}, line {node.start_mark.line + 1}: YAML reads {node.value} as one number; put "
            "it in quotes"
        )
    if node.tag.endswith(":int") and re.fullmatch(r"000|0+[1-7][0-7]+", node.value):
        raise InputError(
            f"{path}, line {node.start_mark.line + 1}: YAML reads {node.value} as "
            f"{int(node.value, 8)}; write numbers without leading zeros or thousands separators, "
            "and names in quotes"
        )


def _check_keys(path: Path, node: yaml.MappingNode) -> None:
    """YAML takes the last of two equal keys, and reads a forgotten value as null."""
    lines: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines and name != "<<":
            raise InputError(
                f"{path} sets {name} on line {lines[name]} and on line {line}; keep one"
            )
        lines[name] = line
        if value.tag.endswith(":null") and not value.value:
            warnings.warn(f"{path}, line {line}: {name} has no value, so it is null", stacklevel=1)


def _check(path: Path, node: yaml.Node, seen: set[yaml.Node]) -> None:
    if node in seen:  # through an alias
        return
    seen.add(node)
    if isinstance(node, yaml.ScalarNode):
        _check_number(path, node)
    elif isinstance(node, yaml.MappingNode):
        _check_keys(path, node)
        for _, value in node.value:
            _check(path, value, seen)
    else:
        for item in node.value:
            _check(path, item, seen)


def check_recipe(path: Path) -> None:
    """Names the line that the parser would misread, or refuse without a cause."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the recipe {path} is not UTF-8 text; save it as UTF-8") from error
    try:
        document = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"the recipe {path} is not valid YAML: {cause}") from error
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"the recipe {path} has no lines of the form `key: value`")
    _check(path, document, set())


def _resolve(config: str) -> str:
    if Path(config).exists() and not Path(config).is_dir():
        if Path(config).is_file():  # a pipe can be read only once
            check_recipe(Path(config))
        return config
    recipes = shipped()
    if path := recipes.get(config.removeprefix("recipes/").removesuffix(".yaml")):
        return str(path)
    raise InputError(f"{config} is neither a file nor a recipe; see `lit-shift recipes`")


def with_recipe_paths(args: list[str]) -> list[str]:
    resolved = []
    for before, arg in zip(["", *args], args, strict=False):
        flag, equals, value = arg.partition("=")
        if before in ("--config", "-c"):
            arg = _resolve(arg)
        elif flag in ("--config", "-c") and equals:
            arg = f"{flag}={_resolve(value)}"
        resolved.append(arg)
    return resolved
