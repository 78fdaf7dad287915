"""The README and the manual: their examples run, their links lead somewhere, and they stay short.

Blocks that are marked `python` or `sh` are run here, and `c` in tests/deploy/test_library.py.
"""

import argparse
import importlib.util
import itertools
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import timm
from PIL import Image

from benchmarks import __main__ as headline
from benchmarks import picture, tables
from lit_shift.cli import main, options, recipes, trainer, trainer_help
from tests.samples import photo, write_photos
from tests.support import ROOT

MOST_WORDS = 12_000
MANUAL = sorted(set(ROOT.glob("docs/**/*.md")) - {ROOT / "docs/api.md"})
TEXTS = {
    page: page.read_text("utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
EXAMPLES = {
    f"{page.relative_to(ROOT)}-{number}": example
    for page in (ROOT / "README.md", *MANUAL)
    for number, example in enumerate(re.findall(r"```(python|sh)\n(.*?)```", TEXTS[page], re.S))
}
BRIEFLY = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--data.loader=torch"]


def prose(page):
    return re.sub(r"```.*?```", "", TEXTS[page], flags=re.S)


def links(page):
    """Each one's text, the file that it leads to, and any anchor."""
    for text, target in re.findall(r"\[([^\[\]]*)\]\(([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        if not file.startswith("https://"):
            yield text, (page.parent / file).resolve() if file else page, anchor


def run_commands(lines, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["lit-shift"])
        patch.setattr(trainer, "keep_freed_memory", lambda: None)
        for program, *arguments in map(shlex.split, lines.splitlines()):
            assert program == "lit-shift"
            main.main(arguments + BRIEFLY * (arguments[0] == "fit"))


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """What the examples take for granted: `photos`, `new.jpg`, and a first run."""
    folder = tmp_path_factory.mktemp("user")
    write_photos(folder / "photos")
    photo(0, 99).save(folder / "new.jpg")
    run_commands("lit-shift fit --config finetune/addressnet --data.root photos", folder)
    return folder


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_run(example, users_folder, tmp_path, monkeypatch):
    language, code = EXAMPLES[example]
    without = shutil.ignore_patterns("runs") if code.startswith("lit-shift fit") else None
    monkeypatch.chdir(shutil.copytree(users_folder, tmp_path / "user", ignore=without))
    monkeypatch.setenv("LIT_SHIFT_BACKEND", "auto")
    if language == "sh":
        run_commands(code, Path.cwd())
    else:
        exec(code, {})


def test_the_commands_that_are_only_shown_have_real_options_and_recipes():
    lines = [line for page in TEXTS for line in re.findall(r"^ +lit-shift (.*)", prose(page), re.M)]
    assert lines
    for command, *arguments in map(shlex.split, lines):
        if add_options := options.COMMANDS[command][1]:
            add_options(parser := argparse.ArgumentParser())
            parser.parse_args(arguments)
        else:
            trainer_help.answer_early(command, arguments)
            recipe = dict(itertools.pairwise(arguments)).get("--config")
            assert not recipe or recipe.endswith(".yaml") or recipe in recipes.shipped()


def test_the_modules_that_the_pages_run_exist():
    modules = {name for text in TEXTS.values() for name in re.findall(r"python -m ([\w.]+)", text)}
    assert modules and not {name for name in modules if not importlib.util.find_spec(name)}


def test_the_manual_is_short():
    words = {page.relative_to(ROOT).as_posix(): len(TEXTS[page].split()) for page in MANUAL}
    assert sum(words.values()) <= MOST_WORDS, words


def test_links_and_anchors_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = [
        (page.name, file.name, anchor)
        for page in TEXTS
        for _, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_every_page_plot_and_result_file_is_linked():
    files = {*MANUAL, *ROOT.glob("docs/plots/*"), *tables.RESULTS.glob("*.json")}
    assert not files - {file for page in TEXTS for _, file, _ in links(page) if file != page}


def test_the_architecture_page_names_functions_that_its_files_have():
    page = ROOT / "docs/maintainers/architecture.md"
    named = [(text, file) for text, file, _ in links(page) if text.startswith("`")]
    assert named
    for text, file in named:
        words = re.findall(r"\w+", file.read_text("utf-8"))
        assert set(re.findall(r"\w+", text)) <= set(words), file


def test_every_model_is_listed():
    modules = {name: timm.models.model_entrypoint(name).__module__ for name in timm.list_models()}
    ours = {name for name, module in modules.items() if module.startswith("lit_shift.models")}
    assert ours and not {name for name in ours if f"`{name}`" not in TEXTS[ROOT / "docs/models.md"]}


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_agree_with_the_result_files(page):
    assert tables.PLACE.search(TEXTS[page])
    assert TEXTS[page] == tables.redrawn(page), "run `python -m benchmarks --redraw`"


def drawn_figures():
    with Image.open(picture.PATH) as image:
        return json.loads(image.info["Description"])


def test_the_picture_agrees_with_the_result_files():
    assert drawn_figures() == picture.panels(), "run `python -m benchmarks --redraw`"


def test_redrawing_takes_in_a_new_result(tmp_path, monkeypatch):
    record, page = tables.load("latency"), Path(shutil.copy(ROOT / "README.md", tmp_path))
    record["models"]["enhanced_addressnet_a"]["speed_up"] = [76, 77, 78]
    record["models"]["enhanced_addressnet_a"]["ms"]["ours"] = [0.1, 0.2, 0.3]
    monkeypatch.setattr(tables, "RESULTS", shutil.copytree(tables.RESULTS, tmp_path / "results"))
    (tables.RESULTS / "latency.json").write_text(json.dumps(record))
    monkeypatch.setattr(tables, "PAGES", [page])
    monkeypatch.setattr(picture, "PATH", tmp_path / "headline.png")
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--redraw"])
    headline.main()
    redrawn = page.read_text("utf-8")
    assert "OpenVINO | **77×** |" in redrawn
    assert tables.PLACE.sub("", redrawn) == tables.PLACE.sub("", TEXTS[ROOT / "README.md"])
    assert [*drawn_figures().values()][-1]["lit_shift"] == 0.2
