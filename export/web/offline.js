// The service worker. Content-addressed files are cache-first. The others are network-first, so a
// rebuilt site appears on the next load.

const NETWORK_TIMEOUT_MS = 1500;

async function fetchResponse(request) {
  const cachedResponse = await caches.match(request, { ignoreSearch: true, cacheName: registration.scope });
  if (cachedResponse && request.url.startsWith(`${registration.scope}fixed/`)) return cachedResponse;
  const networkResponse = fetch(request.url, { cache: "no-cache" });
  if (!cachedResponse) return networkResponse;
  return Promise.race([
    networkResponse.then((response) => (response.ok ? response : cachedResponse), () => cachedResponse),
    new Promise((resolve) => setTimeout(resolve, NETWORK_TIMEOUT_MS, cachedResponse)),
  ]);
}

addEventListener("install", () => skipWaiting());
addEventListener("activate", (event) => event.waitUntil(clients.claim()));
addEventListener("fetch", (event) => event.respondWith(fetchResponse(event.request)));
