import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings
from memoization import install_caches
from PIL import Image

from bloodfilm import synthetic
from bloodfilm.cli import group
from bloodfilm.inference.model import Model

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
install_caches()

SAMPLE = Path(os.environ.get("BLOODFILM_SAMPLE", Path(__file__).parents[2] / "shared" / "data" / "sample"))
COMMAND = [sys.executable, "-m", "bloodfilm"]
FIELD_TYPES = ["neutrophil", "lymphocyte", "neutrophil", "monocyte"]

# Options of `timm.create_model`, by name prefix, that keep each kind of layer but repeat it less often.
SHALLOW_BACKBONE_OPTIONS = {
    "convnext": {"depths": (1, 1, 1, 1)},
    "resne": {"layers": (1, 1, 1, 1)},
    "swin": {"depths": (2, 2, 2, 2)},
    "vgg": {"mlp_ratio": 0.01},  # of the classifier, which no method uses
    "vit": {"depth": 3},
}


def run_cli(*arguments, code=0):
    """Run a command in this process, and return what it printed."""
    result = CliRunner().invoke(
        group, [str(word) for word in arguments], catch_exceptions=False, env={"COLUMNS": "200"}
    )
    assert result.exit_code == code, result.output
    return result.output


def start_cli(*arguments, **options):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_image(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def draw_crop(cell_type, seed=0, **options):
    return synthetic.generate_film((34, 34), types=[cell_type], seed=seed, **options)


@pytest.fixture(scope="session")
def model():
    return Model.load()


@pytest.fixture(scope="session")
def field():
    return synthetic.generate_film((90, 70), types=FIELD_TYPES, seed=1)


@pytest.fixture
def absolute_counts_from_few_cells(monkeypatch):
    """Let the tiny films of the tests have absolute counts."""
    monkeypatch.setattr("bloodfilm.white_cells.counts.MIN_CELLS_FOR_ABSOLUTE_COUNTS", 1)


@pytest.fixture
def shallow_backbones(monkeypatch):
    """Make timm create shallow networks with random weights, which train and export faster and need no download."""
    import timm  # here, since importing PyTorch would slow the start of every test run

    create_model = timm.create_model

    def create_shallow_model(name, **options):
        overrides = next((value for prefix, value in SHALLOW_BACKBONE_OPTIONS.items() if name.startswith(prefix)), {})
        return create_model(name, **options | overrides | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", create_shallow_model)


@pytest.fixture
def photos(tmp_path, field):
    save_image(field.pixels, tmp_path / "photos" / "a.jpg", quality=95)
    save_image(
        synthetic.generate_film((90, 70), types=FIELD_TYPES, seed=2).pixels, tmp_path / "photos" / "b.jpg", quality=95
    )
    return tmp_path / "photos"


@pytest.fixture
def out(photos, tmp_path):
    run_cli("analyze", photos, "-o", tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """Class folders of drawn crops, and labels.csv with splits and attributes."""
    directory = tmp_path_factory.mktemp("classes")
    lines = ["path,cell_type,split,granularity,cell_size"]
    for name, attributes in (("neutrophil", "yes,small"), ("lymphocyte", "no,small"), ("monocyte", "no,big")):
        for seed in range(10):
            save_image(draw_crop(name, seed).pixels, directory / name / f"{name}{seed}.jpg", quality=95)
            lines.append(f"{name}/{name}{seed}.jpg,{name},{'test' if seed > 7 else 'train'},{attributes}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="session")
def sample():
    if not SAMPLE.is_dir():
        pytest.skip("no sample of real data; set BLOODFILM_SAMPLE")
    return SAMPLE
