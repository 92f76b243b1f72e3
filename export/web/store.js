// Projects, classes and examples, as in-memory records with write-through to IndexedDB.
// A record is { id, type, parent, ...fields }. IDs sort in the order of creation.

const DATABASE_VERSION = 1;
const OBJECT_STORE_NAME = "records";

/** Resolves when an IDBRequest succeeds or an IDBTransaction completes. */
function waitForCompletion(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

export class Store {
  #records = new Map();
  #unsavedIds = new Set();
  #database = null;
  #createdCount = 0;
  #onUnsavedCount;

  /**
   * Reads every record of this site. If IndexedDB is unavailable, the store works in memory only.
   *
   * @param {(unsavedCount: number) => void} onUnsavedCount Gets the number of changes that exist
   *   only in memory, after each write.
   * @returns {Promise<Store>}
   */
  static async open(onUnsavedCount) {
    const store = new Store();
    store.#onUnsavedCount = onUnsavedCount;
    try {
      const request = indexedDB.open(`tfsgen ${new URL(".", location).pathname}`, DATABASE_VERSION);
      request.onupgradeneeded = () => request.result.createObjectStore(OBJECT_STORE_NAME, { keyPath: "id" });
      store.#database = await waitForCompletion(request);
      const objectStore = store.#database.transaction(OBJECT_STORE_NAME).objectStore(OBJECT_STORE_NAME);
      for (const record of await waitForCompletion(objectStore.getAll())) store.#records.set(record.id, record);
      navigator.storage?.persist?.();
    } catch {
      onUnsavedCount(1);
    }
    return store;
  }

  /**
   * Creates a record, without storing it.
   *
   * @param {"project" | "class" | "example"} type
   * @param {string | null} parent The parent's ID; null for a project.
   * @param {object} fields
   * @returns {object}
   */
  createRecord(type, parent, fields) {
    const sequenceNumber = String(this.#createdCount++).padStart(7, "0");
    const randomSuffix = Math.random().toString(36).slice(2);
    return { id: `${Date.now()}-${sequenceNumber}-${randomSuffix}`, type, parent, ...fields };
  }

  /**
   * @param {object} record
   * @returns {boolean} Whether the record is stored.
   */
  has(record) {
    return this.#records.has(record.id);
  }

  /**
   * @param {string | null} parent An ID; null lists the projects.
   * @returns {object[]} The records with that parent, oldest first.
   */
  getChildren(parent) {
    const children = this.#records.values().filter((record) => record.parent === parent);
    return [...children].sort((first, second) => (first.id < second.id ? -1 : 1));
  }

  /**
   * Inserts or updates records.
   *
   * @param {...object} records
   * @returns {Promise<void>} Resolves even if IndexedDB rejects the write.
   */
  put(...records) {
    for (const record of records) this.#records.set(record.id, record);
    return this.#persistRecords(records);
  }

  /**
   * Removes a record and its descendants.
   *
   * @param {object} record
   * @returns {Promise<object[]>} The removed records, with `record` first. `put` restores them.
   */
  async remove(record) {
    const listSubtree = (root) => [root, ...this.getChildren(root.id).flatMap(listSubtree)];
    const removedRecords = listSubtree(record);
    for (const { id } of removedRecords) this.#records.delete(id);
    await this.#persistRecords(removedRecords);
    return removedRecords;
  }

  /** Also retries every write that has failed. */
  async #persistRecords(records) {
    for (const { id } of records) this.#unsavedIds.add(id);
    const ids = [...this.#unsavedIds];
    const isSaved = await this.#runWriteTransaction(ids).then(() => true, () => false);
    if (isSaved) for (const id of ids) this.#unsavedIds.delete(id);
    this.#onUnsavedCount(isSaved ? 0 : ids.length);
  }

  async #runWriteTransaction(ids) {
    const transaction = this.#database.transaction(OBJECT_STORE_NAME, "readwrite");
    const objectStore = transaction.objectStore(OBJECT_STORE_NAME);
    for (const id of ids) {
      if (this.#records.has(id)) objectStore.put(this.#records.get(id));
      else objectStore.delete(id);
    }
    await waitForCompletion(transaction);
  }
}
