// The data source of the TensorBoard tab: the plugin's routes, polled for new captures and late ranks.

const POLL_MILLISECONDS = 3000;
const routeUrl = (route, parameters = {}) => new URL(`${route}?${new URLSearchParams(parameters)}`, import.meta.url);
const addressOf = (capture, rank) => ({ folder: capture.folder, index: capture.index, rank });

async function ask(route, parameters) {
  const response = await fetch(routeUrl(route, parameters));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function tensorboardIsDark() {
  try {
    return parent === window ? undefined : parent.document.body.classList.contains("dark-mode");
  } catch {
    return undefined; // Embedded in a page of another origin.
  }
}

export async function render() {
  document.head.append(el("link", { rel: "stylesheet", href: routeUrl("style.css") }));
  let listing = await ask("listing");
  // Folders are analysed when first opened. One may then turn out to hold several captures.
  const opened = new Map();

  const source = {
    hasFullDetail: true,
    entries: () =>
      listing.folders.flatMap(({ name, version }) => {
        const captures = opened.get(name)?.captures ?? [{ name, index: 0 }];
        return captures.map((capture) => ({ name: capture.name, folder: name, index: capture.index, version }));
      }),
    async capture({ folder, index, version }) {
      if (opened.get(folder)?.version !== version) {
        const captures = (await ask("captures", { folder })).map((capture, at) => ({ ...capture, folder, index: at, version }));
        opened.set(folder, { version, captures });
      }
      const { captures } = opened.get(folder);
      return captures[index] ?? captures[0];
    },
    runs: () => ask("runs"),
    details: (capture, rank) => ask("details", addressOf(capture, rank)),
    timeline: (capture, rank, range) => ask("timeline", { ...addressOf(capture, rank), ...range }),
    downloadLabel: () => "Download the trace for Perfetto",
    download: (capture, { rank }) => el("a", { href: routeUrl("trace", addressOf(capture, rank)), download: "" }).click(),
  };
  const app = await startApp(source, tensorboardIsDark());

  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const before = listing;
    listing = document.hidden ? before : await ask("listing").catch(() => before);
    const hasNewFolders = JSON.stringify(listing.folders) !== JSON.stringify(before.folders);
    const shown = listing.folders.find((folder) => folder.name === app.capture?.folder);
    const isStale = app.state.tab === "Monitor" ? listing.monitor !== before.monitor : hasNewFolders && (!shown || shown.version !== app.capture.version);
    // What the user is looking at is only redrawn if it has changed itself.
    if (isStale || hasNewFolders) await app.go({}, { headerOnly: !isStale && !document.querySelector("[aria-busy]") });
  }
}
