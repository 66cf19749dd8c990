// The data source of the TensorBoard tab: the plugin's routes, polled for new captures and late ranks.

const POLL_MILLISECONDS = 3000;
const ANSWERS_KEPT = 12;
const FOLDERS_OPENED_UNASKED = 16;
const NO_SERVER = "TensorBoard's server does not answer. What you see may be out of date. This page goes on by itself when the server is back.";
const routeUrl = (route, parameters = {}) => new URL(`${route}?${new URLSearchParams(parameters)}`, import.meta.url);
const parametersOf = (capture, rank) => ({ folder: capture.folder, id: capture.id, rank });

async function ask(route, parameters) {
  const response = await fetch(routeUrl(route, parameters)).catch(() => null);
  // A proxy answers with one of these for a server that is gone.
  if (!response || [502, 503, 504].includes(response.status)) throw new Error(NO_SERVER);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const answers = new Map();

/** The same question about the same version of the files is asked once. */
async function askOnce(version, route, parameters) {
  const key = JSON.stringify([version, route, parameters]);
  if (!answers.has(key)) answers.set(key, await ask(route, parameters));
  if (answers.size > ANSWERS_KEPT) answers.delete(answers.keys().next().value);
  return answers.get(key);
}

/** TensorBoard's own page, unless this one stands alone or is embedded in one of another origin. */
const board = frameElement ? parent : null;

const isDark = () => (board ? board.document.body.classList.contains("dark-mode") : matchMedia("(prefers-color-scheme: dark)").matches);

/** A change of TensorBoard's theme replaces the user's earlier choice. */
function followTheme() {
  let wasDark = isDark();
  const follow = () => isDark() !== wasDark && (address.keep({ theme: null }), showTheme((wasDark = isDark())));
  if (board) new MutationObserver(follow).observe(board.document.body, { attributeFilter: ["class"] });
}

/** The folders that may hold a capture, since its id begins with the name of one. The longest name comes first. */
const foldersOf = (listing, id) =>
  listing.folders.filter((folder) => folder.names.some((name) => id.startsWith(name))).sort((a, b) => b.name.length - a.name.length);

function tensorboardSource() {
  // Folders are analysed when first opened. One may then turn out to hold several captures.
  const opened = new Map();
  let runs = { version: null, answer: [] };

  const source = {
    isLive: true,
    isDark,
    addressWindow: board,
    addressPrefix: "sp.",
    listing: { folders: [], monitor: null },
    isOpen: ({ name, version }) => opened.get(name)?.version === version,
    async open(folder) {
      const { name, version } = folder;
      if (!source.isOpen(folder)) {
        opened.set(name, { version, captures: (await ask("captures", { folder: name })).map((capture) => ({ ...capture, folder: name, version })) });
      }
      return opened.get(name).captures;
    },
    entries: () => source.listing.folders.flatMap(({ name, label }) => opened.get(name)?.captures ?? { id: name, name: label }),
    async capture(id) {
      for (const folder of foldersOf(source.listing, id)) {
        const captures = await source.open(folder);
        const found = captures.find((one) => one.id === id) ?? (folder.names.includes(id) && captures.at(-1));
        if (found) return found;
      }
      return null;
    },
    runs() {
      const version = source.listing.monitor;
      if (runs.version !== version) runs = { version, answer: ask("runs").catch((error) => ((runs.version = undefined), Promise.reject(error))) };
      return runs.answer;
    },
    details: (capture, rank) => askOnce(capture.version, "details", parametersOf(capture, rank)),
    timeline: (capture, rank, range) => ask("timeline", { ...parametersOf(capture, rank), ...range }),
    comparison: (before, after) => ask("comparison", { ...parametersOf(after, 0), baseline_folder: before.folder, baseline_id: before.id }),
    downloadLabel: () => "Download the trace for Perfetto",
    download: (capture, { rank }) => el("a", { href: routeUrl("trace", parametersOf(capture, rank)), download: "" }).click(),
  };
  return source;
}

/** What the open view is drawn from. It is only drawn again when this changes. */
function inputsOf({ source: { listing }, tab, capture }) {
  const id = address.get("capture");
  if (tab === "Monitor") return JSON.stringify([listing.monitor, listing.folders.map(({ name }) => name)]);
  return JSON.stringify([id && tab !== "Compare" ? foldersOf(listing, id) : listing.folders, (!capture || tab === "Overview") && listing.monitor]);
}

/** Torch's handler puts all cycles into one folder, and only opening it tells its captures. */
async function listCycles(app) {
  const { source } = app;
  const waiting = source.listing.folders.filter((folder) => folder.is_small && folder.label !== folder.name).slice(-FOLDERS_OPENED_UNASKED);
  for (const folder of waiting.filter((one) => !source.isOpen(one))) await source.open(folder).catch(() => null);
  app.showEntries();
}

function tellOfNewCapture(app, before) {
  const { source } = app;
  const folder = source.listing.folders.findLast((one) => !before.folders.some((old) => old.names.some((name) => one.names.includes(name)) && old.cycles >= one.cycles));
  const isShown = app.tab !== "Monitor" && !before.folders.length;
  if (folder && !isShown) app.tellOfCapture(folder.label, async () => app.go({ capture: (await source.open(folder)).at(-1)?.id, tab: "Overview" }));
}

export async function render() {
  document.head.append(el("link", { rel: "stylesheet", href: routeUrl("style.css") }));
  followTheme();
  const source = tensorboardSource();
  const fetchListing = () => ask("listing").then((listing) => ({ listing }), (error) => ({ error }));
  let { listing, error } = await fetchListing();
  source.listing = listing ?? source.listing;
  const app = await startApp(source);

  for (;;) {
    app.tellOfServer(error);
    // Drawing again would break off a drag, or close a list that is open.
    const isInUse = () => document.querySelector("main :active, [aria-busy], :is(select:open)");
    if (!error && !isInUse()) await listCycles(app);
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    if (document.hidden) continue;
    const [hadError, before] = [Boolean(error), source.listing];
    ({ listing, error } = await fetchListing());
    if (error || isInUse()) continue;
    const drawn = inputsOf(app);
    source.listing = listing;
    tellOfNewCapture(app, before);
    await Promise.all([(hadError || inputsOf(app) !== drawn) && app.draw(), app.showJob()]);
  }
}
