"""The docs' `console` and `python` examples, on drawn images."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from conftest import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHORT_TRAINING = ["--max-steps", "2", "--set", "pretrained=false", "--set", "size=64", "--set", "batch=4"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, photos, classes, shallow_backbones, tmp_path, monkeypatch):
    shutil.copytree(classes, tmp_path / "crops")
    shutil.copy(classes / "monocyte" / "monocyte0.jpg", tmp_path / "cell.jpg")
    monkeypatch.chdir(tmp_path)
    for kind, text in EXAMPLE.findall(page.read_text()):
        if kind == "python":
            exec(text, {})
            continue
        for line in text.splitlines():
            command, _, target = line.removeprefix("$ bloodfilm ").partition(" > ")
            arguments = shlex.split(command, comments=True)
            output = run_cli(*arguments, *(SHORT_TRAINING if arguments[0] in ("train", "compare") else ()))
            assert output
            if target:
                Path(target).write_text(output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
