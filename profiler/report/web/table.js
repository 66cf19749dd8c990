// A sortable, searchable table. Its order, search and length are kept in the address, under its name.

const PAGE_ROWS = 40;

/** A column is [title, key or getter, format]. Without a format it is text. Columns with no values are left out. */
function dataTable(name, rows, columnList, { sortBy, onPick, labels } = {}) {
  const columns = columnList
    .map(([title, key, format]) => ({ title, format, get: typeof key === "function" ? key : (row) => row[key] }))
    .filter((column, index) => index === 0 || rows.some((row) => column.get(row)));
  const [kept, query] = [address.get(`${name}.sort`) ?? `-${sortBy}`, address.get(`${name}.search`)];
  let order = { column: columns.find((column) => column.title === kept.slice(1)), sign: kept[0] === "-" ? -1 : 1 };
  let limit = address.numbers(`${name}.rows`)?.[0] ?? PAGE_ROWS;

  const body = el("tbody");
  const tally = el("span", { class: "note", "aria-live": "polite" });
  const more = link("Show more", () => ((limit *= 4), address.keep({ [`${name}.rows`]: limit }), draw()));
  const oninput = () => (address.keep({ [`${name}.search`]: search.value }), draw());
  const search = el("input", { type: "search", placeholder: "Search", "aria-label": `Search ${name}`, value: query, oninput });
  const heads = columns.map((column) =>
    el("th", { class: !column.format && "text", scope: "col" }, el("button", { onclick: () => sort(column) }, column.title)),
  );

  function sort(column) {
    order = { column, sign: order.column === column ? -order.sign : column.format ? -1 : 1 };
    address.keep({ [`${name}.sort`]: (order.sign < 0 ? "-" : "+") + column.title });
    draw();
  }

  function compare(a, b) {
    const [first, second] = [order.column.get(a), order.column.get(b)];
    if (first == null || second == null) return (first == null) - (second == null);
    return order.sign * (order.column.format ? first - second : String(first).localeCompare(second, "en", { numeric: true }));
  }

  function cell(row, column, index) {
    const value = column.get(row);
    if (value == null) return el("td", { class: !column.format && "text" }, "–");
    if (column.format) return el("td", {}, column.format(value));
    const text = labels?.get(value) ?? value;
    return el("td", { class: String(value).includes("\n") ? "text lines" : "text", title: value }, onPick && index === 0 ? link(text, () => onPick(row)) : text);
  }

  function draw() {
    const needle = search.value.toLowerCase();
    const holds = (row) => columns.some((column) => !column.format && String(column.get(row) ?? "").toLowerCase().includes(needle));
    const found = rows.filter((row) => !needle || holds(row));
    if (order.column) found.sort(compare);
    heads.forEach((head, index) => {
      if (columns[index] === order.column) head.setAttribute("aria-sort", order.sign < 0 ? "descending" : "ascending");
      else head.removeAttribute("aria-sort");
    });
    body.replaceChildren(...found.slice(0, limit).map((row) => el("tr", {}, columns.map((column, index) => cell(row, column, index)))));
    tally.textContent = found.length ? `${count(Math.min(limit, found.length))} of ${count(found.length)}` : "Nothing matches.";
    more.hidden = found.length <= limit;
  }

  draw();
  return [
    (rows.length > 8 || query) && controls(search, tally),
    el("div", { class: "scroll" }, el("table", { "aria-label": name }, el("thead", {}, el("tr", {}, heads)), body)),
    el("div", {}, more),
  ];
}
