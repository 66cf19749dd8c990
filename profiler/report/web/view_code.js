// The user's code: Python time as a flame graph, and modules as a tree.

function moduleTree(app, modules) {
  const names = new Set(modules.map((one) => one.name));
  const children = Map.groupBy(modules, (one) => (names.has(one.parent) ? one.parent : null));
  const flipped = new Set((address.get("modules") ?? "").split("\n").filter(Boolean));
  const side = app.rank.device ? "device" : "host";
  const phases = [["forward", "Forward"], ["backward", "Backward"], ["recompute", "Recomputed"]].filter(([key]) => modules.some((one) => one[`${key}_${side}_us`]));
  const longest = largest(modules.map((one) => one[`${side}_us`])) || 1;
  const byTime = (list) => (list ?? []).toSorted((a, b) => b[`${side}_us`] - a[`${side}_us`]);

  function rows(one, depth) {
    const isOpen = depth < 2 !== flipped.has(one.name);
    const flip = () => (flipped.delete(one.name) || flipped.add(one.name), app.go({ modules: [...flipped].join("\n") }));
    const fold = children.has(one.name)
      ? el("button", { class: "fold", "aria-expanded": String(isOpen), "aria-label": `Modules in ${one.name}`, onclick: flip }, isOpen ? "▾" : "▸")
      : el("span", { class: "fold" });
    const time = (key) => one[`${key}_${side}_us`];
    const bar = phases.map(([key]) => el("span", { class: key === "recompute" ? "data" : key, style: { width: `${(time(key) / longest) * 100}%` } }));
    const row = el(
      "tr",
      {},
      el("td", { class: "text", style: { paddingLeft: `${depth * 18}px` } }, fold, link(one.name, () => app.go(longestInTimeline(app.rank.rank, one.event ?? one.name)))),
      el("td", { class: "text" }, one.kind),
      el("td", {}, count(one.count)),
      phases.map(([key]) => el("td", {}, duration(time(key)))),
      el("td", { class: "bar" }, el("div", { class: "stack" }, bar)),
    );
    return [row, isOpen && depth < 40 && byTime(children.get(one.name)).map((child) => rows(child, depth + 1))];
  }

  const heads = ["Module", "Class", "Calls", ...phases.map(([, title]) => title), ""].map((title, index) => el("th", { class: index < 2 && "text", scope: "col" }, title));
  return [
    el("div", { class: "scroll" }, el("table", { "aria-label": "modules" }, el("thead", {}, el("tr", {}, heads)), el("tbody", {}, byTime(children.get(null)).map((one) => rows(one, 0))))),
    note(`Times are on the ${side}, and include the modules below.`),
  ];
}

async function codeView(app) {
  const { rank } = app;
  const details = await app.source.details(app.capture, rank.rank);
  if (!details) return notInFile("code", rank);
  const { python_calls: calls, modules } = details;
  return [
    card(`Python time of rank ${rank.rank}, ${extentOf(rank)}`, calls.length ? flameGraph(app, calls) : note("This trace has no Python stacks. Capture with this profiler, or with stacks.")),
    card(`Modules of rank ${rank.rank}, ${extentOf(rank)}`, modules.length ? moduleTree(app, modules) : note("This trace has no modules. Capture at level2, or set with_stack: true.")),
  ];
}
