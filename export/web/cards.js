// Renders one card for each class. A card's handlers close over its class record, so an example
// cannot be added to another class while the list changes.

import { createElement, createFileHandler, createHandler, getElement, getObjectUrl } from "./dom.js";
import { showSamples } from "./samples.js";

const COLLAPSED_THUMBNAIL_COUNT = 10;
// Rendering at once after a rename would discard the click that moved the focus out of the input.
const RENAME_RENDER_DELAY_MS = 300;
const expandedClassIds = new Set();

/**
 * Replaces the cards, and keeps the keyboard focus.
 *
 * @param {import("./project.js").Project} project
 * @param {object} actions Callbacks into the page. A string that one returns becomes the status.
 * @param {() => Promise<File>} actions.captureImage
 * @param {(classRecord: object, files: File[]) => Promise<string>} actions.addExamples
 * @param {(record: object, statusMessage: string) => Promise<string>} actions.deleteRecord
 * @param {() => Promise<void>} actions.renderPage
 */
export function renderClassCards(project, actions) {
  const focusedId = document.activeElement?.id;
  const cards = project.classes.map((classRecord) => createCard(project, classRecord, actions));
  getElement("classes").replaceChildren(...cards);
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
}

function createCard(project, classRecord, actions) {
  const rows = [createHeader, createControls, createThumbnails].map((createChildren) =>
    createElement("div", { className: "row" }, ...createChildren(project, classRecord, actions)),
  );
  return createElement("div", { className: "class", role: "group", ariaLabel: classRecord.name }, ...rows);
}

function createHeader(project, classRecord, { deleteRecord, renderPage }) {
  const renameClass = async ({ target }) => {
    const requestedName = target.value;
    target.value = classRecord.name; // It stays if the requested name is invalid.
    classRecord.name = project.validateClassName(requestedName, classRecord);
    target.value = classRecord.name;
    await project.store.put(classRecord);
    setTimeout(createHandler(renderPage), RENAME_RENDER_DELAY_MS);
  };
  const nameInput = createElement("input", {
    ...getControlAttributes(classRecord, "name", "Name of the class"),
    value: classRecord.name,
    onchange: createHandler(renameClass),
  });
  const deleteClass = () => deleteRecord(classRecord, `Deleted ${classRecord.name}.`);
  return [nameInput, createButton(classRecord, "Delete", "Delete the class", deleteClass)];
}

function createControls(project, classRecord, { captureImage, addExamples }) {
  const addText = project.record.domain === "photos" ? "Add photo" : "Add drawing";
  const addCapturedImage = async () => addExamples(classRecord, [await captureImage()]);
  const fileInput = createElement("input", {
    ...getControlAttributes(classRecord, "files", "Upload to"),
    type: "file",
    accept: "image/*",
    multiple: true,
    onchange: createFileHandler((files) => addExamples(classRecord, files)),
  });
  const controls = [
    createButton(classRecord, addText, `${addText} to`, addCapturedImage, "main"),
    createElement("label", { className: "button" }, "Upload", fileInput),
  ];
  if (project.generator) {
    const files = project.getExamples(classRecord).map(({ file }) => file);
    const generateSamples = () => showSamples(project.generator, classRecord.name, files);
    controls.push(createButton(classRecord, "Generate", "Generate more of", generateSamples));
  }
  return controls;
}

function createThumbnails(project, classRecord, { deleteRecord, renderPage }) {
  const examples = project.getExamples(classRecord);
  const isExpanded = expandedClassIds.has(classRecord.id);
  const firstIndex = isExpanded ? 0 : Math.max(0, examples.length - COLLAPSED_THUMBNAIL_COUNT);
  const thumbnails = examples.slice(firstIndex).map((example, offset) => {
    const alt = `Example ${firstIndex + offset + 1} of ${classRecord.name}`;
    const onclick = () => showExample(example, alt, deleteRecord);
    const image = createElement("img", { src: getObjectUrl(example.file), alt, loading: "lazy", decoding: "async" });
    return createElement("button", { id: example.id, className: "thumb", onclick }, image);
  });
  if (firstIndex === 0) return thumbnails;
  const expandCard = () => {
    expandedClassIds.add(classRecord.id);
    return renderPage();
  };
  return [...thumbnails, createButton(classRecord, `All ${examples.length}`, "Show all examples of", expandCard)];
}

/** The ID is the same in every render, so that the control can keep the focus. */
function getControlAttributes(classRecord, key, labelPrefix) {
  return { id: `${classRecord.id} ${key}`, ariaLabel: `${labelPrefix} ${classRecord.name}` };
}

function createButton(classRecord, text, labelPrefix, action, className = "") {
  const attributes = getControlAttributes(classRecord, text, labelPrefix);
  return createElement("button", { ...attributes, className, onclick: createHandler(action) }, text);
}

function showExample(example, alt, deleteRecord) {
  const dialog = getElement("viewer");
  Object.assign(getElement("viewed"), { src: getObjectUrl(example.file), alt });
  getElement("close-viewer").onclick = () => dialog.close();
  getElement("remove").onclick = createHandler(() => {
    dialog.close();
    return deleteRecord(example, "Removed an example.");
  });
  dialog.showModal();
}
