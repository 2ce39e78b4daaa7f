// One cell's dialog.
"use strict";

const HISTORY_SHOWN = 30;
const METRICS = [
  ["microseconds", "Time of a call (µs)"],
  ["error", "Share of the error limit"],
  ["graphs", "Graphs"],
  ["compile_seconds", "Time to compile (s)"],
];

function table(label, header, rows) {
  const line = (tag, texts) => element("tr", {}, ...texts.map((text, place) =>
    element(tag, place === texts.length - 1 && tag === "td" ? { class: "wide" } : {}, figure(text))));
  const whole = element("table", {}, element("thead", {}, line("th", header)), element("tbody", {}, ...rows.map((row) => line("td", row))));
  return element("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, whole);
}

function showHistory(parent, cell, details, machine) {
  const measured = METRICS.filter(([name]) => details[name]);
  const rows = details.runs.map((run, index) => [
    element("span", { class: "whole" }, DATA.runs[run].date), badge(details.states[index]),
    ...measured.map(([name]) => details[name][index]), DATA.runs[run].versions,
  ]);
  const plots = element("div", { class: "plots" });
  const header = ["Run", "Outcome", ...measured.map(([, title]) => title), "Versions"];
  parent.append(element("h3", {}, "History"), plots, table("History", header, rows.slice(-HISTORY_SHOWN).reverse()));
  for (const [name, title] of measured.filter(([name]) => new Set(details[name].filter((value) => value !== null)).size > 1)) {
    const points = details.runs.map((run, index) => [run, details[name][index]]);
    timePlot(plots, title, [{ name: cell, points }], { upgrades: machine.upgrades, height: 160 });
  }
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
  const figures = Object.entries(row.bench ?? row.timing ?? {}).filter(([, value]) => value !== null);
  return [
    row.reason ? element("pre", {}, row.reason) : "",
    ...row.checks.filter((check) => check.diagnosis).map(diagnosisOf),
    element("h3", {}, "Run it again"),
    element("pre", { class: "command" }, rerun),
    ...(checks.length ? [element("h3", {}, "Checks"), table("Checks", ["Check", "Outcome", "Evidence", "Value", "Limit", "Detail"], checks)] : []),
    figures.length ? element("details", {}, element("summary", {}, "Timing"), table("Timing", ["Figure", "Value"], figures)) : "",
    ...(row.log ? [element("h3", {}, "What it printed"), element("pre", { class: "log" }, row.log)] : []),
  ];
}

function changeOf({ change, isRegression, row }) {
  if (!change) return "";
  const [verdict, detail, since] = change;
  const words = [row.reason && detail.includes(row.reason) ? "" : detail, since].filter(Boolean).join("; ");
  return element("p", { class: isRegression ? "banner" : "note" }, element("strong", {}, verdict), words && `: ${words}`);
}

async function showDetails(cell, machineName) {
  const [dialog, index] = [byId("details"), DATA.cells.indexOf(cell)];
  const having = DATA.machines.filter((machine) => index >= 0 && machine.states[index] !== ".");
  const machine = machineName === null ? having[0] : DATA.machines[machineNamed(machineName)];
  let details, problem;
  if (index < 0) problem = element("p", { class: "banner" }, "These runs have no such cell.");
  else if (!having.includes(machine)) problem = element("p", { class: "banner" }, `These runs have no result for this cell on ${machineName}.`);
  else {
    try {
      details = (await load(`${Math.floor(index / DATA.chunk)}`))[index % DATA.chunk][DATA.machines.indexOf(machine)];
    } catch (error) {
      problem = failureToLoad(error, () => showDetails(cell, machineName));
    }
  }
  if (state().get("cell") !== cell) return; // it was closed meanwhile
  const close = element("button", { type: "button" }, "Close");
  close.addEventListener("click", () => dialog.close());
  const links = having.map((each) =>
    element("a", { href: address({ on: each.name }), "data-cell": "", ...(each === machine && { "aria-current": "true" }) }, each.name));
  dialog.replaceChildren(close, element("h2", { id: "details-title" }, ...breakable(cell)), element("nav", { "aria-label": "Machines" }, ...links), problem ?? "");
  if (!dialog.open) dialog.showModal();
  close.focus();
  if (problem) return;
  const { date, card } = DATA.runs[details.runs.at(-1)];
  const path = details.row.path ? ` The matrix multiplication was ${details.row.path}.` : "";
  const status = badge(machine.states[index], { isOld: index in machine.old });
  dialog.append(element("p", {}, status, ` On ${card}, at ${date}.${path}`), changeOf(details), ...resultOf(details));
  showHistory(dialog, cell, details, machine);
}
