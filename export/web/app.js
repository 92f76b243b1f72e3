// The page's entry point: opens a project, and connects the controls to it.

import { Camera } from "./camera.js";
import { renderClassCards } from "./cards.js";
import { createElement, createFileHandler, createHandler, downloadBlob, encodeCanvas, getElement, setStatus } from "./dom.js";
import { DrawingPad } from "./pad.js";
import { precacheSite } from "./precache.js";
import { renderPredictions, setQueries } from "./predictions.js";
import { Project } from "./project.js";
import { Store } from "./store.js";
import { runJob } from "./worker_client.js";

const LOAD_ERROR = "The models did not load. Reload with a connection; if that fails, build the site again.";
// A zip holds photos if the drawing model rejects more than this fraction of a sample of its images.
const DOMAIN_SAMPLE_SIZE = 9;
const MAX_REJECTED_FRACTION = 1 / 3;

const camera = new Camera(getElement("camera"));
const pad = new DrawingPad(
  getElement("pad"),
  createHandler(async () => setQueries(project, [await createImageBitmap(pad.canvas)])),
);
const store = await Store.open((unsavedCount) => (getElement("unsaved").hidden = !unsavedCount));
const undoStack = []; // The records that each deletion removed.
let site; // The content of site.json.
let project;
let runtimeFiles;

const listDomains = () => [...new Set(site.models.map((model) => model.domain))];
const listProjectRecords = () => store.getChildren(null).filter(({ domain }) => listDomains().includes(domain));

function throwLoadError(cause) {
  throw new Error(LOAD_ERROR, { cause });
}

function createProjectRecord(domain, baseName = `My ${domain}`, fields = {}) {
  const duplicateCount = listProjectRecords().filter(({ name }) => name.startsWith(baseName)).length;
  const name = duplicateCount ? `${baseName} ${duplicateCount + 1}` : baseName;
  return store.createRecord("project", null, { domain, name, ...fields });
}

async function openProject(record) {
  setStatus("Loading the models.");
  const models = site.models.filter((model) => model.domain === record.domain);
  getElement("menu").hidePopover();
  getElement("project").hidden = true; // Otherwise new examples would go to the previous project.
  runtimeFiles = await runJob("loadModels", site.runtime, models).catch(async (cause) => {
    if (project) await renderPage();
    throwLoadError(cause);
  });
  record.opened = Date.now();
  await store.put(record);
  project = new Project(store, record, site);
  camera.stop();
  pad.clear();
  await setQueries(project, []);
  await renderPage();
  return "Ready. Your pictures stay on this device.";
}

function openLatestProject() {
  const [latest] = listProjectRecords().sort((first, second) => second.opened - first.opened);
  return openProject(latest ?? createProjectRecord(listDomains()[0]));
}

function renderPage() {
  const options = listProjectRecords().map((record) =>
    createElement("option", { value: record.id, selected: record === project.record }, record.name),
  );
  getElement("projects").replaceChildren(...options);
  getElement("project-name").value = project.record.name;
  const hasDrawings = project.record.domain === "drawings";
  const visibilityById = {
    pad: hasDrawings,
    clear: hasDrawings,
    ink: hasDrawings,
    "camera-button": !hasDrawings,
    camera: camera.isOn,
    flip: camera.isOn,
    query: Boolean(project.classifier),
    undo: undoStack.length > 0,
    project: true,
  };
  for (const [id, isVisible] of Object.entries(visibilityById)) getElement(id).hidden = !isVisible;
  getElement("camera-button").textContent = `${camera.isOn ? "Stop" : "Start"} the camera`;
  getElement("predictions").ariaLive = camera.isOn ? "off" : "polite";
  renderClassCards(project, {
    captureImage,
    addExamples: (classRecord, files) => addExamples(project, [[classRecord, files]]),
    deleteRecord,
    renderPage,
  });
  return renderPredictions(project);
}

async function captureImage() {
  if (project.record.domain === "photos") return camera.capturePhoto();
  if (pad.isBlank) throw new Error("Draw something first.");
  const file = encodeCanvas(pad.canvas, "drawing.png");
  pad.clear();
  await setQueries(project, []);
  return file;
}

/** Adds [class record, files] pairs to `targetProject`, and returns a status message. */
async function addExamples(targetProject, filesByClass) {
  const errorMessages = [];
  for (const [classRecord, files] of filesByClass) {
    const showProgress = (doneCount) => setStatus(`${classRecord.name}: ${doneCount} of ${files.length}`);
    errorMessages.push(...(await targetProject.addExamples(classRecord, files, showProgress)));
  }
  await renderPage();
  if (!errorMessages.length) return `Added ${filesByClass.flatMap(([, files]) => files).length}.`;
  const [firstMessage, ...otherMessages] = errorMessages;
  return otherMessages.length ? `${firstMessage} ${otherMessages.length} more could not be used.` : firstMessage;
}

async function deleteRecord(record, statusMessage) {
  undoStack.push(await store.remove(record));
  await (record.type === "project" ? openLatestProject() : renderPage());
  return statusMessage;
}

async function undoDeletion() {
  const records = undoStack.pop();
  await store.put(...records);
  await (records[0].type === "project" ? openProject(records[0]) : renderPage());
  return "Put back.";
}

/** A zip does not state its domain. Most of the images that a drawing model rejects are photos. */
async function detectDomain(files) {
  if (listDomains().length === 1) return listDomains()[0];
  const drawingModel = site.models.find((model) => model.domain === "drawings");
  await runJob("loadModels", site.runtime, [drawingModel]);
  const sample = files.slice(0, DOMAIN_SAMPLE_SIZE);
  const results = await Promise.allSettled(sample.map((file) => runJob("readImage", drawingModel, file)));
  const rejectedCount = results.filter(({ status }) => status === "rejected").length;
  return rejectedCount / sample.length > MAX_REJECTED_FRACTION ? "photos" : "drawings";
}

async function importZip(zip, { domain, ...fields } = {}) {
  const filesByLabel = await runJob("unpackClasses", zip).catch((cause) => {
    throw new Error(`Cannot open ${zip.name}: ${cause.message}.`, { cause });
  });
  domain ??= await detectDomain(filesByLabel.map(([, files]) => files[0]));
  await openProject(createProjectRecord(domain, zip.name.replace(/\.zip$/i, ""), fields));
  const targetProject = project; // The user may open another project during the import.
  const filesByClass = filesByLabel.map(([name, files]) => [
    store.createRecord("class", targetProject.record.id, { name }),
    files,
  ]);
  await store.put(...filesByClass.map(([classRecord]) => classRecord));
  return addExamples(targetProject, filesByClass);
}

async function exportZip() {
  const filesByLabel = project.classes.map((classRecord) => [
    classRecord.name,
    project.getExamples(classRecord).map(({ file }) => file),
  ]);
  downloadBlob(await runJob("packClasses", filesByLabel), `${project.record.name}.zip`);
}

/** Calls `startStream`, and classifies frames until that stream is stopped or replaced. */
async function classifyCameraFrames(startStream) {
  await startStream().finally(renderPage);
  const stream = camera.video.srcObject;
  while (stream && camera.video.srcObject === stream) {
    await setQueries(project, [await camera.captureFrame()]);
    await new Promise(requestAnimationFrame);
  }
}

function stopCamera() {
  camera.stop();
  return renderPage();
}

function clearPad() {
  pad.clear();
  return setQueries(project, []);
}

async function renameProject({ target }) {
  project.record.name = target.value.trim() || project.record.name;
  await store.put(project.record);
  await renderPage();
}

async function submitNewClass(event) {
  event.preventDefault();
  const { name } = await project.addClass(getElement("class-name").value);
  getElement("class-name").value = "";
  await renderPage();
  return `Now add examples to ${name}.`;
}

function connectControls() {
  const clickActionsById = {
    clear: clearPad,
    "camera-button": () => (camera.isOn ? stopCamera() : classifyCameraFrames(() => camera.start())),
    flip: () => classifyCameraFrames(() => camera.switchFacingMode()),
    "new-drawings": () => openProject(createProjectRecord("drawings")),
    "new-photos": () => openProject(createProjectRecord("photos")),
    "delete-project": () => deleteRecord(project.record, `Deleted ${project.record.name}.`),
    export: exportZip,
    undo: undoDeletion,
  };
  for (const [id, action] of Object.entries(clickActionsById)) getElement(id).onclick = createHandler(action);
  getElement("dark").onchange = ({ target }) => pad.clear(target.checked);
  getElement("import").onchange = createFileHandler(([zip]) => importZip(zip));
  getElement("query-files").onchange = createFileHandler(async (files) => {
    await stopCamera();
    await setQueries(project, files);
  });
  getElement("projects").onchange = createHandler(({ target }) =>
    openProject(listProjectRecords().find(({ id }) => id === target.value)),
  );
  getElement("project-name").onchange = createHandler(renameProject);
  getElement("new-class").onsubmit = createHandler(submitNewClass);
  addEventListener("beforeunload", (event) => {
    if (!getElement("unsaved").hidden) event.preventDefault();
  });
}

async function startApp() {
  site = await fetch("site.json", { cache: "no-cache" }).then((response) => response.json()).catch(throwLoadError);
  for (const domain of listDomains()) getElement(`new-${domain}`).hidden = false;
  const { file: initialZipUrl, domain } = site.start ?? {};
  if (initialZipUrl && !listProjectRecords().some(({ start }) => start === initialZipUrl)) {
    const zip = new File([await (await fetch(initialZipUrl)).blob()], "My classes.zip");
    setStatus(`Ready. ${await importZip(zip, { domain, start: initialZipUrl })}`);
  } else {
    setStatus(await openLatestProject());
  }
  const isCached = await precacheSite(site, runtimeFiles).then(() => true, () => false);
  document.body.dataset.offline = isCached;
  if (!isCached) setStatus("Ready, but not for use offline: that needs https, and room on this device.");
}

connectControls();
await createHandler(startApp)();
