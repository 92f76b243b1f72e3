// An open project: its classes, their examples, and the classifier that is adapted to them.

import { runJob } from "./worker_client.js";

const foldCase = (name) => name.normalize().toLowerCase();

export class Project {
  #supportSetKey = null; // The IDs of the examples to which the worker's task is adapted.

  /**
   * @param {import("./store.js").Store} store
   * @param {object} record The project's record.
   * @param {object} site The content of site.json.
   */
  constructor(store, record, site) {
    const models = site.models.filter(({ domain }) => domain === record.domain);
    this.store = store;
    this.record = record;
    this.classifier = models.find(({ kind }) => kind === "classifier");
    this.generator = models.find(({ kind }) => kind === "generator");
  }

  /** @returns {object[]} The class records, oldest first. */
  get classes() {
    return this.store.getChildren(this.record.id);
  }

  /**
   * @param {object} classRecord
   * @returns {object[]} Its example records, oldest first.
   */
  getExamples(classRecord) {
    return this.store.getChildren(classRecord.id);
  }

  /**
   * Checks a class name. Names that differ only in case would share a directory on some file systems.
   *
   * @param {string} text
   * @param {object} [renamedRecord] The class that is being renamed, if any.
   * @returns {string} The trimmed name.
   * @throws {Error} If the name is empty, or another class has it.
   */
  validateClassName(text, renamedRecord) {
    const name = text.trim();
    if (!name) throw new Error("Name the class first.");
    if (this.classes.some((record) => record !== renamedRecord && foldCase(record.name) === foldCase(name))) {
      throw new Error(`There is a class named ${name} already.`);
    }
    return name;
  }

  /**
   * @param {string} text The name, as it was typed.
   * @returns {Promise<object>} The new class's record.
   */
  async addClass(text) {
    const classRecord = this.store.createRecord("class", this.record.id, { name: this.validateClassName(text) });
    await this.store.put(classRecord);
    return classRecord;
  }

  /**
   * Adds every file that the project's models can use.
   *
   * @param {object} classRecord
   * @param {File[]} files
   * @param {(doneCount: number) => void} onProgress
   * @returns {Promise<string[]>} An error message for each other file.
   */
  async addExamples(classRecord, files, onProgress) {
    const errorMessages = [];
    for (const [index, originalFile] of files.entries()) {
      try {
        const file = await runJob("compressForStorage", originalFile);
        const features = await runJob("readImage", this.classifier ?? this.generator, file);
        const fields = { file, features, model: this.classifier?.folder };
        await this.store.put(this.store.createRecord("example", classRecord.id, fields));
      } catch (error) {
        errorMessages.push(`Cannot use ${originalFile.name}: ${error.message}.`);
      }
      onProgress(index + 1);
    }
    return errorMessages;
  }

  /**
   * Classifies a query, and first adapts the classifier if the examples have changed.
   *
   * @param {Float32Array} features
   * @returns {Promise<{label: string, probability: number, isKnown: boolean} | null>} Null until
   *   two classes have examples.
   */
  async predict(features) {
    const supportSet = this.classes
      .map((classRecord) => ({ label: classRecord.name, examples: this.getExamples(classRecord) }))
      .filter(({ examples }) => examples.length);
    if (supportSet.length < 2) return null;
    await this.#adaptClassifier(supportSet.map(({ examples }) => examples));
    const { probabilities, isKnown } = await runJob("classifyFeatures", features);
    const probability = Math.max(...probabilities);
    return { label: supportSet[probabilities.indexOf(probability)].label, probability, isKnown };
  }

  async #adaptClassifier(examplesByClass) {
    const key = examplesByClass.map((examples) => examples.map(({ id }) => id)).join(" ");
    if (key === this.#supportSetKey) return;
    for (const example of examplesByClass.flat()) await this.#updateStaleFeatures(example);
    const featuresByClass = examplesByClass.map((examples) => examples.map(({ features }) => features));
    await runJob("adaptClassifier", this.classifier, featuresByClass);
    this.#supportSetKey = key;
  }

  /** Stored features are stale if the site has been rebuilt with another classifier. */
  async #updateStaleFeatures(example) {
    if (example.model === this.classifier.folder) return;
    example.features = await runJob("readImage", this.classifier, example.file);
    example.model = this.classifier.folder;
    if (this.store.has(example)) await this.store.put(example);
  }
}
