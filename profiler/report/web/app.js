// The frame around the views: which capture, which rank, which tab.

const VIEWS = {
  Overview: overviewView,
  Ranks: ranksView,
  Operators: operatorsView,
  Kernels: kernelsView,
  Memory: memoryView,
  Timeline: timelineView,
  Monitor: monitorView,
  Compare: compareView,
};

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
}

function tabList(app) {
  const names = Object.keys(VIEWS);
  function onkeydown(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step) app.go({ tab: names.at((names.indexOf(app.state.tab) + step) % names.length) });
  }
  const tab = (name) => {
    const isOpen = name === app.state.tab;
    return el("button", { role: "tab", "aria-selected": String(isOpen), tabindex: isOpen ? 0 : -1, onclick: () => app.go({ tab: name }) }, name);
  };
  return el("div", { role: "tablist", onkeydown }, names.map(tab));
}

function headerFor(app) {
  const { capture, entries, rank } = app;
  const flipTheme = () => (setTheme(document.documentElement.dataset.theme !== "dark"), app.go({}));
  return [
    el(
      "div",
      { class: "controls" },
      el("h1", {}, "Step profiler"),
      capture && picker("Capture", entries.map((entry) => [entry.name, entry.name]), capture.name, (name) => app.go({ capture: name })),
      rank && picker("Rank", capture.ranks.map((one) => [one.rank, rankLabel(capture, one.rank).slice(5)]), rank.rank, (number) => app.go({ rank: number })),
      el("span", { class: "grow" }),
      el("button", { "aria-label": "Switch between light and dark", onclick: flipTheme }, "◐"),
    ),
    tabList(app),
  ];
}

async function contentFor(app) {
  const { capture, state } = app;
  if (state.tab === "Monitor") return monitorView(app);
  if (!capture) return emptyState("No captures yet", "Traces appear here once a job has passed its window. To ask a running job for one, use: profiler trigger");
  const warnings = ["Overview", "Ranks"].includes(state.tab) || !app.rank ? capture.warnings.slice(0, 6).map(warning) : [];
  return [warnings, app.rank ? await VIEWS[state.tab](app) : emptyState("No rank of this capture can be read", "The reason is given above.")];
}

/** Rebuilding the page must not take the keyboard's place away. */
function keepingFocus(rebuild) {
  const { activeElement: active } = document;
  const label = active?.getAttribute("aria-label");
  const wasTab = active?.getAttribute("role") === "tab";
  rebuild();
  if (active?.isConnected) return;
  const again = [...document.querySelectorAll("[aria-label]")].find((node) => label && node.getAttribute("aria-label") === label);
  (wasTab ? document.querySelector('[aria-selected="true"]') : again)?.focus();
}

/** `source` gives entries, capture, details, timeline, runs and download, from the file or from TensorBoard. */
async function startApp(source, isDark = matchMedia("(prefers-color-scheme: dark)").matches) {
  const [header, main] = [el("header"), el("main", { role: "tabpanel" }, note("Reading the traces…"))];
  const app = { source, state: { tab: "Overview" }, entries: [], capture: null, rank: null };
  let latest = 0;

  async function load() {
    const entries = await source.entries();
    const entry = entries.find((one) => one.name === app.state.capture) ?? entries.at(-1);
    const capture = entry ? await source.capture(entry) : null;
    const rank = [app.state.rank, capture?.telling[0]].map((number) => capture?.ranks.find((one) => one.rank === number)).find(Boolean);
    return { entries: await source.entries(), capture, rank };
  }

  app.fail = (error) => main.replaceChildren(warning(`This could not be shown: ${error.message}`));
  app.go = async (changes, { headerOnly = false } = {}) => {
    const mine = ++latest;
    Object.assign(app.state, "tab" in changes && { query: "" }, changes);
    main.setAttribute("aria-busy", "true");
    try {
      const loaded = await load();
      if (mine !== latest) return;
      Object.assign(app, loaded);
      app.state.capture = app.capture?.name;
      keepingFocus(() => header.replaceChildren(...headerFor(app)));
      const content = headerOnly ? null : await contentFor(app);
      if (mine === latest && content) keepingFocus(() => main.replaceChildren(...present([content])));
    } catch (error) {
      app.fail(error);
    }
    if (mine === latest) main.removeAttribute("aria-busy");
    hideTooltip();
  };

  setTheme(isDark);
  document.body.append(header, main, tooltip);
  const hasOnlyMonitor = !(await source.entries()).length && (await source.runs()).length;
  await app.go(hasOnlyMonitor ? { tab: "Monitor" } : {});
  return app;
}
