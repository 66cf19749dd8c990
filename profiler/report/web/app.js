// Draws the view that the address names, whenever that or the data changes.

// These mean nothing in another capture.
const OF_ONE_CAPTURE = { zoom: null, event: null, folds: null, scroll: null, fixes: null, memory: null, place: null };

function absentNotice(title, help, way) {
  return el("section", { class: "card empty", role: "alert" }, el("h2", {}, title), note(help), way && el("div", {}, way));
}

const goneNotice = (what, onLatest) =>
  absentNotice(`${what} is no longer here`, "It was deleted or renamed, or the address is of another folder.", onLatest && link("Open the latest", onLatest));
const noSuchRank = (app, whole) =>
  absentNotice(`Rank ${address.get("rank")} is not in this ${whole}`, "It was not recorded, or its file is missing.", link("Open a rank that is", () => app.go({ rank: null })));

async function contentFor(app) {
  const { capture, rank, tab } = app;
  if (tab === "Monitor") return monitorView(app);
  if (!capture && address.get("capture")) return goneNotice(`The capture ${address.get("capture")}`, () => app.go({ capture: null }));
  if (!capture) {
    const toMonitor = (await app.source.runs()).length ? " What is known without one is under Monitor." : "";
    return emptyState("No captures yet", `Traces appear here once a job has passed its window. To ask a running job for one, use: profiler trigger.${toMonitor}`);
  }
  if (!rank && capture.ranks.length && tab !== "Compare") return [noSuchRank(app, "capture"), warningsOf(capture.warnings)];
  if (!rank && tab !== "Compare") return [emptyState(capture.verdict, ""), warningsOf(capture.warnings)];
  // These views give the warnings of the whole capture themselves. The others get those of their rank.
  if (["Overview", "Ranks", "Compare"].includes(tab)) return VIEWS[tab](app);
  const own = [...rank.warnings, ...(rank.partial ? [`The capture is partial, since ${rank.partial}.`] : [])];
  return [warningsOf(own, tab === "Timeline" && !rank.is_cut && !rank.partial ? 0 : 3), await VIEWS[tab](app)];
}

/** Rebuilding the page must not take the keyboard's place away. */
function keepingFocus(rebuild) {
  const { activeElement: active } = document;
  const identity = (node) => [node.tagName, node.getAttribute("role") === "tab" ? node.ariaSelected : (node.ariaLabel ?? node.textContent), node.closest("table")?.ariaLabel].join();
  const wanted = active && active !== document.body && (active.getAttribute("role") === "tab" ? "BUTTON,true," : identity(active));
  rebuild();
  if (!wanted || active.isConnected) return;
  const again = [...document.querySelectorAll(active.tagName)].find((node) => identity(node) === wanted);
  (again ?? document.querySelector("canvas.timeline") ?? document.querySelector("main")).focus({ preventScroll: true });
  if (again && active.type === "search") again.setSelectionRange(active.selectionStart, active.selectionEnd);
}

/** `source` gives entries, capture, details, timeline, comparison, runs and download, from the file or from TensorBoard. */
async function startApp(source) {
  const [header, main] = [el("header"), el("main", { role: "tabpanel", tabindex: -1 }, note("Reading the traces…"))];
  const banner = el("p", { class: "warning banner", role: "alert", hidden: "" });
  const news = el("p", { class: "news", role: "status", hidden: "" });
  const app = { source, entries: [], capture: null, rank: null, tab: "Overview" };
  const job = jobStateBar(app);
  let [latest, shownHeader] = [0, ""];

  /** A rank that came along from another capture or view gives way. One that the user asked for does not. */
  async function load(mayDropRank) {
    const wanted = address.get("capture") ?? source.entries().at(-1)?.id;
    const capture = wanted ? await source.capture(wanted) : null;
    const usual = !wanted && (await source.runs()).length ? "Monitor" : "Overview";
    const tab = Object.hasOwn(VIEWS, address.get("tab")) ? address.get("tab") : usual;
    const find = () => capture?.ranks.find((one) => one.rank === (address.numbers("rank")?.[0] ?? capture.telling[0]));
    if (mayDropRank && tab !== "Monitor" && !find()) address.keep({ rank: null });
    return { entries: source.entries(), capture, rank: find(), tab };
  }

  function drawHeader() {
    const shown = JSON.stringify([app.entries.map(({ name }) => name), address.get("capture"), app.capture?.version, app.rank?.rank, app.tab]);
    if (shown !== shownHeader) keepingFocus(() => header.replaceChildren(...headerFor(app, job.state)));
    shownHeader = shown;
  }

  app.tellOfServer = (error) => Object.assign(banner, { hidden: !error, textContent: error?.message ?? "" });
  app.tellOfCapture = (name, onOpen) => {
    const close = () => (news.hidden = true);
    news.replaceChildren(`A new capture has arrived: ${name}. `, link("Open it", () => (close(), onOpen())), " · ", link("Dismiss", close));
    news.hidden = false;
  };
  app.showJob = () => job.show().catch(app.tellOfServer);
  app.showEntries = () => ((app.entries = source.entries()), drawHeader());
  app.draw = async ({ mayDropRank = false } = {}) => {
    const mine = ++latest;
    main.setAttribute("aria-busy", "true");
    showTheme(source.isDark());
    try {
      const loaded = await load(mayDropRank);
      if (mine !== latest) return;
      Object.assign(app, loaded);
      if (app.capture || app.tab === "Monitor") address.keep({ capture: app.capture?.id ?? address.get("capture"), tab: app.tab });
      drawHeader();
      const content = await contentFor(app);
      if (mine === latest) keepingFocus(() => main.replaceChildren(...present([content])));
    } catch (error) {
      if (mine === latest) main.replaceChildren(warning(`This could not be shown: ${error.message}`));
    }
    if (mine === latest) main.removeAttribute("aria-busy");
    hideTooltip();
  };
  app.go = async (changes) => {
    const isElsewhere = "tab" in changes && changes.tab !== app.tab;
    address.push({ ...("capture" in changes && changes.capture !== address.get("capture") && OF_ONE_CAPTURE), ...changes });
    await app.draw({ mayDropRank: !("rank" in changes) });
    if (isElsewhere) scrollTo(0, 0);
  };

  document.body.append(header, el("div", { class: "on-top" }, banner, job.alarm, news), main, tooltip);
  address.open(source.addressWindow ?? window, source.addressPrefix ?? "", app.draw);
  await Promise.all([app.draw(), app.showJob()]);
  return app;
}
