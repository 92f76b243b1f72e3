// Registers the service worker, offline.js, and fills its cache.

/**
 * Caches the site's files, and evicts those of an earlier build.
 *
 * @param {object} site The content of site.json.
 * @param {string[]} runtimeFiles The files of the LiteRT.js build that this browser uses.
 * @returns {Promise<void>} Rejects without https, or if the storage is full.
 */
export async function precacheSite(site, runtimeFiles) {
  const { scope } = await navigator.serviceWorker.register("offline.js");
  const cache = await caches.open(scope);
  const appFiles = site.files.filter((path) => !path.startsWith(site.runtime));
  const requiredUrls = ["./", "site.json", ...appFiles, ...runtimeFiles].map((path) => new URL(path, scope).href);
  const cachedUrls = new Set((await cache.keys()).map((request) => request.url));
  // A file under fixed/ is content-addressed, so its cached copy is never stale.
  const isUpToDate = (url) => cachedUrls.has(url) && url.startsWith(`${scope}fixed/`);
  await cache.addAll(requiredUrls.filter((url) => !isUpToDate(url)));
  const obsoleteUrls = cachedUrls.difference(new Set(requiredUrls));
  await Promise.all([...obsoleteUrls].map((url) => cache.delete(url)));
  await navigator.serviceWorker.ready;
}
