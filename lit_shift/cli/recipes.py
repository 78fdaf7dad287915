"""`lit-shift recipes`: lists the shipped recipes, which `--config` takes by name."""

import argparse
from pathlib import Path

from lit_shift._bundled import bundled
from lit_shift._errors import InputError


def shipped() -> dict[str, Path]:
    root = bundled("recipes")
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in sorted(root.rglob("*.yaml"))}


def run(args: list[str]) -> None:
    argparse.ArgumentParser("lit-shift recipes", description=__doc__).parse_args(args[1:])
    recipes = shipped()
    for name, path in recipes.items():
        summary = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:{max(map(len, recipes))}}  {summary}")


def _resolve(config: str) -> str:
    if Path(config).exists() and not Path(config).is_dir():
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
