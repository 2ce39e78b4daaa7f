// One cell's dialog. What a result says only ever becomes a text node.
"use strict";

const HISTORY_SHOWN = 30;
const METRICS = [
  ["error", "share of the error limit"],
  ["graphs", "graphs"],
  ["compile_seconds", "first compiled call (s)"],
  ["microseconds", "time of a call (µs)"],
];
const chunks = new Map();
const dialog = document.getElementById("details");

function element(tag, attributes, ...children) {
  const drawn = tag === "svg" || tag === "polyline";
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.map((child) => child ?? ""));
  return made;
}

function breakable(id) {
  return id.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", {})]);
}

function badge(letter, count) {
  const [words, sign, style] = DATA.states[letter] ?? ["not planned", "?", "bad"];
  const text = count === undefined ? ` ${words}` : ` ${count} ${words}`;
  return element("span", { class: `state ${style}` }, element("span", { "aria-hidden": "true" }, sign), text);
}

function table(label, header, rows) {
  const line = (tag, texts) => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));
  const body = element("tbody", {}, ...rows.map((row) => line("td", row)));
  const whole = element("table", {}, element("thead", {}, line("th", header)), body);
  return element("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, whole);
}

function sparkline(title, values) {
  const known = values.filter((value) => value !== null);
  const top = Math.max(...known) || 1;
  const points = values.flatMap((value, index) =>
    value === null ? [] : [`${(200 * index) / (values.length - 1)},${42 - (40 * value) / top}`]);
  const drawing = element("svg", { viewBox: "0 0 200 44", "aria-hidden": "true" }, element("polyline", { points: points.join(" ") }));
  return element("div", { class: "note" }, `${title}: ${known[0]} → ${known.at(-1)}`, drawing);
}

function historyOf(details, column) {
  const measured = METRICS.filter(([name]) => details[name]);
  const rows = details.runs.map((run, index) => [
    column.runs[run][0], badge(details.states[index]), ...measured.map(([name]) => details[name][index]), column.runs[run][1],
  ]);
  return [
    element("h3", {}, "History"),
    element("div", { class: "trends" }, ...(rows.length > 1 ? measured.map(([name, title]) => sparkline(title, details[name])) : [])),
    table("History", ["run", "outcome", ...measured.map(([, title]) => title), "environment"], rows.slice(-HISTORY_SHOWN).reverse()),
  ];
}

function diagnosisOf({ name, tensor, diagnosis }) {
  const { detail, layer, legend, map, declaration, costs, unmet } = diagnosis;
  const lines = [detail && `Cause: ${detail}`, layer && `First wrong in: ${layer}`, legend, ...(map ?? [])];
  if (declaration) {
    const except = unmet?.length ? `, except on ${unmet.map((label) => `[${label}]`).join(", ")}` : "";
    lines.push(`It satisfies this recipe${except}:`, declaration, ...(costs ?? []).map((cost) => `# ${cost}`));
  }
  return element("pre", {}, [[name, tensor].filter(Boolean).join(" "), ...lines].filter(Boolean).join("\n"));
}

function resultOf({ row, rerun }) {
  const checks = row.checks.map((check) => [
    [check.name, check.target, check.tensor].filter(Boolean).join(" "),
    ["failed", "xpassed"].includes(check.outcome) ? element("span", { class: "state bad" }, check.outcome) : check.outcome,
    check.evidence, check.value, check.limit, check.detail,
  ]);
  const diagnoses = row.checks.filter((check) => check.diagnosis).map(diagnosisOf);
  const figures = Object.entries(row.bench ?? row.timing ?? {}).filter(([, value]) => value !== null);
  return [
    row.reason ? element("pre", {}, row.reason) : "",
    diagnoses.length ? element("h3", {}, "Diagnosis") : "",
    ...diagnoses,
    element("h3", {}, "Rerun"),
    element("pre", {}, rerun),
    element("h3", {}, "Checks"),
    checks.length ? table("Checks", ["check", "outcome", "evidence", "value", "limit", "detail"], checks) : "None ran.",
    figures.length ? element("details", {}, element("summary", {}, "Timing"), table("Timing", ["figure", "value"], figures)) : "",
    element("h3", {}, "Log"),
    row.log ? element("pre", {}, row.log) : "It printed nothing.",
  ];
}

function loaded(number, chunk) {
  chunks.set(number, chunk);
  const now = state();
  showDetails(now.get("cell"), now.get("on") ?? now.get("column"));
}

function showDetails(cell, columnName) {
  const index = DATA.cells.indexOf(cell);
  if (index < 0) return dialog.close();
  const number = Math.floor(index / DATA.chunk);
  if (!chunks.has(number)) return document.head.append(element("script", { src: `cells/${number}.js` }));
  const all = chunks.get(number)[index % DATA.chunk];
  const having = [...all.keys()].filter((place) => all[place].runs.length || all[place].change);
  const place = having.find((each) => DATA.columns[each].name === columnName) ?? having[0];
  const [details, column] = [all[place], DATA.columns[place]];
  const links = having.map((each) => {
    const href = address({ on: DATA.columns[each].name });
    return element("a", each === place ? { href, "aria-current": "true" } : { href }, DATA.columns[each].name);
  });
  const close = element("button", { type: "button" }, "Close");
  close.addEventListener("click", () => dialog.close());
  dialog.replaceChildren(
    close,
    element("h2", { id: "details-title" }, ...breakable(cell)),
    element("nav", { "aria-label": "Environments" }, ...links),
    element("p", {}, badge(column.states[index]), details.row?.path ? ` The GEMM was ${details.row.path}.` : ""),
    details.change ? element("p", { class: "banner" }, details.change) : "",
    ...(details.row ? resultOf(details) : []),
    ...historyOf(details, column),
  );
  if (!dialog.open) dialog.showModal();
  return close.focus();
}

dialog.addEventListener("close", () => {
  if (state().has("cell") && !dialog.open) history.replaceState(null, "", address({ cell: "", on: "" }));
});
