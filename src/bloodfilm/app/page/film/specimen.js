// Dialogs that rename, remove, merge and split specimens, and assign shared photos. Each action can be undone.
import { showDialog, showFormDialog, showFormError } from "../dialogs.js";
import {
  createButton,
  createElement,
  createField,
  createSelect,
  navigateTo,
  renderIfChanged,
  setChildren,
  showToast,
  subscribe,
} from "../dom.js";
import { postJson } from "../server.js";
import { describeSpecimen, listOtherSpecimens, matchesSearch } from "../worklist.js";
import { createThumbnail } from "./images.js";

const MAX_LISTED_SPECIMENS = 200;
const MAX_LISTED_PHOTOS = 60;

async function applyArrangement(film, route, values, destinationHash = undefined) {
  await film.flush();
  const { description } = await postJson(route, { specimen: film.id, ...values });
  if (destinationHash) navigateTo(destinationHash);
  else await film.sync();
  const undo = () => postJson("undo_arrangement", { description }).then(() => showToast("Undone."));
  showToast(description, createButton("Undo", undo));
}

export function showRenameDialog(film) {
  const input = createElement("input", { name: "name", value: film.about.name, required: true, autofocus: true });
  const submit = (values) => applyArrangement(film, "rename_specimen", values);
  return showFormDialog("Rename this specimen", createField("Name", input), "Rename", submit);
}

export function showRemoveDialog(film) {
  film.checkEditable();
  const text = " leaves the worklist and the tables. Nothing is deleted: restore it under Removed.";
  const submit = () => applyArrangement(film, "remove_specimen", {}, "#/");
  return showFormDialog(
    "Remove this specimen",
    createElement("p", createElement("b", film.patient), text),
    "Remove",
    submit,
  );
}

export async function showMergeDialog(film) {
  film.checkEditable();
  const rows = await listOtherSpecimens(film.id);
  if (!rows.length) return showToast("There is no other specimen.");
  const list = createSelect({ name: "other", size: 7, required: true }, []);
  const search = createElement("input", { type: "search", autofocus: true, oninput: filterList });
  function filterList() {
    const matches = rows.filter((row) => matchesSearch(row, search.value)).slice(0, MAX_LISTED_SPECIMENS);
    setChildren(
      list,
      matches.map((row) => new Option(describeSpecimen(row), row.id)),
    );
  }
  filterList();
  const text = createElement(
    "p",
    "The other specimen's photos and corrections join the film of ",
    createElement("b", film.patient),
    ".",
  );
  const content = [text, createField("Search", search), createField("The other specimen", list)];
  return showFormDialog("Merge two parts of one film", content, "Merge", (values) =>
    applyArrangement(film, "merge_specimens", values),
  );
}

export function showSplitDialog(film) {
  film.checkEditable();
  const firstImages = [...Map.groupBy(film.about.images, (image) => image.file).values()].map(([image]) => image);
  const createOption = (image) =>
    createElement(
      "label.thumb",
      image.kind && createThumbnail(film, image),
      createElement("span", createElement("input", { type: "checkbox", value: image.file }), image.name),
    );
  const grid = createElement(
    "fieldset.thumbs",
    createElement("legend", "Tick the photos of the other film"),
    firstImages.map(createOption),
  );
  const nameField = createField("Name of the new specimen", createElement("input", { name: "name", required: true }));
  function submit(values) {
    const files = [...grid.querySelectorAll(":checked")].map((checkbox) => Number(checkbox.value));
    return applyArrangement(film, "split_specimen", { ...values, files });
  }
  return showFormDialog("Split off some photos", [grid, nameField], "Split", submit, "dialog.wide");
}

/** Returns a button for each of the two specimens that share all of `photos`. */
function createOwnerButtons(film, photos, verb, assignPhotos) {
  const [{ patient, other_specimen_id, other_patient }] = photos;
  const files = photos.map((photo) => photo.file_id);
  return [
    createButton(`${verb} to ${patient}`, () => assignPhotos(files, film.id)),
    createButton(`${verb} to ${other_patient}`, () => assignPhotos(files, other_specimen_id)),
  ];
}

function createSharedPhotoRow(film, photo, assignPhotos) {
  const thumbnail = photo.image && createThumbnail({ id: photo.image.specimen }, photo.image);
  return createElement(
    "div.shared-photo",
    createElement("div.thumb", thumbnail, createElement("span", photo.name)),
    createElement("div.stack.close", createOwnerButtons(film, [photo], "Belongs", assignPhotos)),
  );
}

/** Returns the rows for `photos`, which are shared with one specimen. */
function createSharedPhotoRows(film, photos, assignPhotos) {
  const verb = `All ${photos.length} belong`;
  return [
    photos.length > 1 && createElement("div.shared-photo", createOwnerButtons(film, photos, verb, assignPhotos)),
    photos.slice(0, MAX_LISTED_PHOTOS).map((photo) => createSharedPhotoRow(film, photo, assignPhotos)),
  ];
}

/** Lists the photos that are also under another specimen, and closes when none is left. */
export function showSharedPhotosDialog(film) {
  const list = createElement("div.stack");
  const text = createElement(
    "p",
    "Each of these photos is under two specimens. Say whose film it shows; it then leaves the other.",
  );
  const errorOutput = createElement("p.problem", { role: "alert" });
  const dialog = showDialog(
    "dialog.wide",
    "Photos under two patients",
    createElement("div.stack", text, errorOutput, list),
  );
  function assignPhotos(files, owner) {
    setChildren(errorOutput);
    return applyArrangement(film, "assign_photos", { files, owner }).catch((error) =>
      showFormError(null, errorOutput, error),
    );
  }
  const controller = new AbortController();
  dialog.addEventListener("close", () => controller.abort());
  subscribe(film, ["about"], controller.signal, () => {
    const photos = film.about.shared_photos;
    if (!photos.length) dialog.close();
    const groups = [...Map.groupBy(photos, (photo) => photo.other_specimen_id).values()];
    renderIfChanged(list, photos, () => groups.map((group) => createSharedPhotoRows(film, group, assignPhotos)));
  });
}
