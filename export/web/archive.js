// Reads and writes a project as a zip of class directories.

import { unzipSync, zipSync } from "./fflate.js";

const MAX_UNPACKED_BYTES = 2 ** 30;
const IMAGE_EXTENSION = /\.(png|jpe?g|webp|gif|bmp|avif|heic|heif|tiff?)$/i;
const HIDDEN_PATH = /(^|[\\/])(\.|__MACOSX)/;
// Characters that some file system rejects or reads as a path, and a "%" that looks like an escape.
const UNSAFE_CHARACTER = /[\p{Cc}\\/:*?"<>|]|^\.|[. ]$|%(?=[0-9A-F]{2})/gu;
const ESCAPE_SEQUENCE = /%([0-7][0-9A-F])/g;

const escapeCharacter = (character) => `%${character.charCodeAt().toString(16).toUpperCase().padStart(2, "0")}`;
const escapeLabel = (label) => label.replace(UNSAFE_CHARACTER, escapeCharacter);
const unescapeLabel = (name) => name.replace(ESCAPE_SEQUENCE, (_, hex) => String.fromCharCode(parseInt(hex, 16)));

/**
 * Writes a zip with one directory for each label.
 *
 * @param {[string, File[]][]} filesByLabel
 * @returns {Promise<Blob>}
 */
export async function packClasses(filesByLabel) {
  const entries = Object.create(null);
  for (const [label, files] of filesByLabel) {
    const directory = `${escapeLabel(label)}/`;
    entries[directory] = new Uint8Array();
    for (const [index, file] of files.entries()) {
      const extension = IMAGE_EXTENSION.exec(file.name)?.[0] ?? ".png";
      entries[directory + String(index).padStart(4, "0") + extension] = await file.bytes();
    }
  }
  return new Blob([zipSync(entries, { level: 0 })], { type: "application/zip" });
}

/**
 * Reads a zip of class directories. A directory that holds all classes is not part of their labels.
 *
 * @param {Blob} zip
 * @returns {Promise<[string, File[]][]>} The image files of each label.
 * @throws {Error} If the zip is too large, or has an image outside any directory.
 */
export async function unpackClasses(zip) {
  let unpackedBytes = 0;
  const filter = ({ name, originalSize }) => {
    if (!IMAGE_EXTENSION.test(name) || HIDDEN_PATH.test(name)) return false;
    unpackedBytes += originalSize;
    if (unpackedBytes > MAX_UNPACKED_BYTES) throw new Error("it holds more than 1 GB");
    return true;
  };
  const entries = Object.entries(unzipSync(await zip.bytes(), { filter })).map(([path, content]) => {
    const directories = path.split(/[\\/]/);
    const fileName = directories.pop();
    return { directories, file: new File([content], fileName) };
  });
  if (!entries.length || entries.some(({ directories }) => !directories.length)) {
    throw new Error("it needs one folder of pictures for each class, and no picture outside them");
  }
  const hasCommonParent = ({ directories }) => directories.length > 1 && directories[0] === entries[0].directories[0];
  while (entries.every(hasCommonParent)) {
    for (const { directories } of entries) directories.shift();
  }
  const entriesByLabel = Map.groupBy(entries, ({ directories }) => directories.map(unescapeLabel).join("/"));
  return [...entriesByLabel].map(([label, classEntries]) => [label, classEntries.map(({ file }) => file)]);
}
