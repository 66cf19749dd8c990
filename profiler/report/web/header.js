// The bar on top: which capture, which rank, which view.

const VIEWS = {
  Overview: overviewView,
  Ranks: ranksView,
  Operators: operatorsView,
  Kernels: kernelsView,
  Code: codeView,
  Memory: memoryView,
  Timeline: timelineView,
  Monitor: monitorView,
  Compare: compareView,
};

function tabList(app) {
  const names = Object.keys(VIEWS);
  function onkeydown(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step) app.go({ tab: names.at((names.indexOf(app.tab) + step) % names.length) });
  }
  const tab = (name) => {
    const isOpen = name === app.tab;
    return el("button", { role: "tab", "aria-selected": String(isOpen), tabindex: isOpen ? 0 : -1, onclick: () => app.go({ tab: name }) }, name);
  };
  return el("div", { role: "tablist", onkeydown }, names.map(tab));
}

/** A chosen capture that is gone stays in the list, so that another never seems to be chosen. */
function capturePicker(label, entries, chosen, onPick) {
  const options = entries.map(({ id, name }) => [id, name]);
  return picker(label, entries.some(({ id }) => id === chosen) ? options : [[chosen, chosen ? `${chosen} (gone)` : "Choose one"], ...options], chosen, onPick);
}

function rankPicker(app) {
  const options = app.capture.ranks.map((one) => [one.rank, `${rankLabel(app.capture, one.rank).slice(5)}${one.worker ? `: ${one.worker}` : ""}`]);
  return picker("Rank", options, app.rank.rank, (number) => app.go({ rank: number, event: null, scroll: null }));
}

function switchTheme() {
  address.push({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" });
  showTheme();
}

function headerFor(app, jobState) {
  const chosen = address.get("capture");
  return [
    controls(
      el("h1", {}, "Step profiler"),
      chosen && capturePicker("Capture", app.entries, chosen, (id) => app.go({ capture: id })),
      app.rank && !["Monitor", "Compare"].includes(app.tab) && rankPicker(app),
      el("span", { class: "grow" }),
      jobState,
      button("◐", "Switch between light and dark", switchTheme),
    ),
    tabList(app),
  ];
}
