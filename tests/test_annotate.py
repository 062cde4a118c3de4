"""`annotate`, over several rounds."""

import csv
import shutil

import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image
from PIL import Image, ImageFilter

import bloodfilm
from bloodfilm.annotation import annotator, qualification, review_queue
from bloodfilm.domain.edits import EditContext
from bloodfilm.evaluation.labels import reader
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing
from bloodfilm.store.store import Store


@pytest.fixture
def project(classes, tmp_path):
    """Six crops. Two are blurred, so that any model leaves them for a person."""
    crops = tmp_path / "project" / "crops"
    crops.mkdir(parents=True)
    for path in classes.glob("*/*[01].jpg"):
        shutil.copy(path, crops)
    for path in crops.glob("neutrophil*"):
        Image.open(path).filter(ImageFilter.GaussianBlur(8)).save(path)
    return tmp_path / "project"


def annotate(project, *options, code=0):
    return run_cli("annotate", project / "crops", "-o", project / "set", *options, code=code)


def read_label_rows(project):
    return {row["img_name"]: row for row in read_csv(project / "set" / "labels.csv")}


def get_label_and_source(row, column):
    return row[column], row[f"{column}_source"]


def edit_label_sheet(project, name, delimiter=",", **fields):
    rows = read_label_rows(project)
    rows[name] |= fields
    with (project / "set" / "labels.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[name]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows.values())


def label_first_queued_cell(project, idempotency_key=None, **changes):
    """Returns the name of the image."""
    with Store(project / "set" / "review") as store:
        (specimen,) = store.specimens.list_all()
        cell_id = next(iter(review_queue.load_questions(store, specimen.id)))
        editing.correct_cells(store, specimen.id, {cell_id: changes}, EditContext(idempotency_key))
        return next(cell.image for cell in conclude(store, specimen.id).cells.records() if cell.cell_id == cell_id)


def test_model_qualifies_only_above_accuracy_bar():
    confidence, is_correct = np.linspace(1, 0.5, 100), np.arange(100) < 60
    assert qualification.qualify_head(confidence, is_correct, 0.96).coverage == 0.62
    assert qualification.qualify_head(confidence, ~is_correct, 0.96).threshold == qualification.UNREACHABLE_THRESHOLD
    assert (
        qualification.qualify_head(confidence[:10], is_correct[:10], 0.9).threshold
        == qualification.UNREACHABLE_THRESHOLD
    )


def test_custom_attribute_is_learnt_and_outlier_images_are_reported(classes, tmp_path):
    expert = [path for path in sorted(classes.glob("*/*.jpg")) if not path.stem.endswith("9")]
    lines = [f"{path},{'Yes' if 'neutrophil' in path.name else 'No'}" for path in expert]
    (tmp_path / "expert.csv").write_text("\n".join(["path,Lobed", *lines]))
    options = ("--labels", tmp_path / "expert.csv", "--bar", 0.9, "--queue", 0)
    unlike = "unlike these (27 expert-labelled cells"
    assert unlike not in run_cli("annotate", classes, "-o", tmp_path / "set", *options)
    rows = read_label_rows(tmp_path)
    assert list(rows["monocyte0.jpg"])[:3] == ["img_name", "label", "cell_size"]
    assert get_label_and_source(rows["monocyte0.jpg"], "lobed") == ("no", "person")
    assert get_label_and_source(rows["neutrophil9.jpg"], "lobed") == ("yes", "model")
    assert "model-labelled" in (tmp_path / "set" / "DATA_CARD.md").read_text()
    assert {name for example in reader.read_examples(tmp_path / "set" / "labels.csv") for name in example.labels} == {
        "lobed"
    }
    for path in expert[::9]:
        save_image((np.asarray(Image.open(path)) * (0.9, 0.75, 0.5)).astype(np.uint8), tmp_path / "yellow" / path.name)
    run_cli("annotate", tmp_path / "yellow", "-o", tmp_path / "other", *options)
    assert unlike in (tmp_path / "other" / "DATA_CARD.md").read_text()


def test_sheet_edits_persist_across_rounds(project):
    annotate(project, "--queue", 0)
    edit_label_sheet(project, "monocyte0.jpg", ";", label="Blast", cell_shape="Irregular", cell_size="", Seen="JS")
    for _ in range(2):
        annotate(project, "--queue", 0)
        row = read_label_rows(project)["monocyte0.jpg"]
        assert get_label_and_source(row, "label") == ("Blast", "person")
        assert get_label_and_source(row, "cell_shape") == ("irregular", "person")
        assert (row["cell_size"], row["Seen"]) == ("", "JS")
    assert "person" not in read_label_rows(project)["monocyte1.jpg"].values()
    assert [path.name for path in (project / "set" / "edited").iterdir()] == ["labels-1.csv"]


def test_invalid_sheet_value_raises_error_and_keeps_sheet(project):
    annotate(project, "--queue", 0)
    edit_label_sheet(project, "lymphocyte1.jpg", cell_shape="square")
    typed = (project / "set" / "labels.csv").read_bytes()
    assert "row 3: cell_shape is 'square'" in annotate(project, code=2)
    assert (project / "set" / "labels.csv").read_bytes() == typed


def test_labels_survive_renamed_project_and_deleted_files(project):
    annotate(project, "--queue", 2)
    name = label_first_queued_cell(project, cell_shape="irregular")
    project = project.rename(project.with_name("renamed"))
    (project / "crops" / name).rename(project / "crops" / "moved.jpg")
    annotate(project, "--queue", 2)
    assert get_label_and_source(read_label_rows(project)["moved.jpg"], "cell_shape") == ("irregular", "person")
    assert len(read_label_rows(project)) == 6
    shutil.rmtree(project / "set" / "review")
    (project / "crops" / "moved.jpg").unlink()
    annotate(project, "--queue", 0)
    assert get_label_and_source(read_label_rows(project)["moved.jpg"], "cell_shape") == ("irregular", "person")


def test_latest_label_takes_precedence(project):
    annotate(project, "--queue", 1)
    name = label_first_queued_cell(project, "first", cell_shape="irregular", cytoplasm_vacuole="yes")
    annotate(project, "--queue", 0)
    edit_label_sheet(project, name, cell_shape="round")
    annotate(project, "--queue", 0)
    assert get_label_and_source(read_label_rows(project)[name], "cell_shape") == ("round", "person")
    with Store(project / "set" / "review") as store:
        editing.undo_edit(store, store.specimens.list_all()[0].id, "first")
    annotate(project, "--queue", 0)
    assert get_label_and_source(read_label_rows(project)[name], "cell_shape") == ("round", "person")
    assert read_label_rows(project)[name]["cytoplasm_vacuole_source"] != "person"


def test_queue_lists_blank_columns(project):
    annotate(project, "--queue", 2)
    with Store(project / "set" / "review") as store:
        (specimen,) = store.specimens.list_all()
        asked = review_queue.load_questions(store, specimen.id)
        cells = list(conclude(store, specimen.id).cells.records())
    assert len(cells) == len(asked) == 2
    for cell in cells:
        blank = [
            name for name, value in read_label_rows(project)[cell.image].items() if not value and "_source" not in name
        ]
        assert asked[cell.cell_id] == ["cell_type" if name == "label" else name for name in blank]


def test_expert_labels_persist_without_labels_option(project):
    paths = sorted((project / "crops").iterdir())[:4]
    (project / "expert.csv").write_text(
        "path,toxic\n" + "".join(f"{path},{row % 2}\n" for row, path in enumerate(paths))
    )
    annotate(project, "--labels", project / "expert.csv", "--queue", 0)
    annotate(project, "--queue", 0)
    assert [row["toxic"] for row in read_label_rows(project).values()] == [*"0101", "", ""]


@pytest.mark.parametrize("name", ["labels.csv", "DATA_CARD.md", "model/card.json"])
def test_annotate_does_not_overwrite_user_file(name, project):
    user_file = project / "set" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("path,label\na.jpg,blast\n")
    assert user_file.name in annotate(project, code=2)
    assert user_file.read_text() == "path,label\na.jpg,blast\n"


def test_other_lab_gets_no_model_label_before_sample_is_answered(classes, model, tmp_path, monkeypatch):
    monkeypatch.setattr(annotator, "MIN_SAMPLE_COUNT", 22)
    monkeypatch.setattr(review_queue, "enqueue_questions", lambda *arguments: None)  # the answers go into the sheet
    options = {"only": "Label", "bar": 0.9, "model": model}
    first = bloodfilm.annotate(classes, tmp_path / "set", queue=22, **options)
    assert not any(row.written.by_model for row in first.rows)
    assert "unlike these" in first.cautions[0]
    assert list(first.questions.values()) == [["cell_type"]] * 22
    sheet = first.to_pandas()
    assert sheet.filter(like="probability_").sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-3)
    expected = sheet.img_name.str.extract(r"([a-z]+)")[0]
    sheet.assign(label=expected.where(sheet.in_queue, "")).to_csv(tmp_path / "set" / "labels.csv", index=False)

    second = bloodfilm.annotate(classes, tmp_path / "set", queue=0, **options)
    filled = second.to_pandas().query("label_source == 'model'")
    assert second.basis == "22 answers on these images, cross-validated"
    assert len(filled) >= 6
    assert filled.label.str.lower().tolist() == expected[filled.index].tolist()

    for path in classes.glob("*/*0.jpg"):
        save_image((np.asarray(Image.open(path)) * (0.9, 0.75, 0.5)).astype(np.uint8), tmp_path / "yellow" / path.name)
    third = bloodfilm.annotate(tmp_path / "yellow", tmp_path / "set", queue=0, **options)
    assert not any(row.written.by_model for row in third.rows)


def test_value_absent_from_qualification_is_not_accepted():
    labels = ["neutrophil"] * 30 + ["blast"]
    result = qualification.qualify_head(np.linspace(1, 0.7, 31), np.arange(31) < 30, 0.9, labels)
    assert result.accepts("neutrophil", 0.9)
    assert not result.accepts("blast", 0.99)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"only": "colour"}, "no column 'colour'"), ({"bar": 96}, "bar must be"), ({"second": "b.csv"}, "give labels")],
)
def test_invalid_option_raises_error(options, message, project, model):
    with pytest.raises(bloodfilm.BloodfilmError, match=message):
        bloodfilm.annotate(project / "crops", project / "set", model=model, **options)
