// The section Cells: each cell's latest result, in a column for each machine.
"use strict";

const PAGE = 100;
const REASONS_SHOWN = 8;
const verdictOf = (index, machine) => machine.changed[index]?.[0];
const plain = (text) => text.replaceAll("\n", "").toLowerCase();
const filterNames = () => ["show", "generation", "column", ...DATA.axes, "text", "reason", "cause", "page", "view"];
let axesOf, shows;

function buildFilters() {
  axesOf = DATA.cells.map((id) => id.split("/"));
  const inState = (letters) => (index, machine) => letters.includes(machine.states[index]);
  const withVerdict = (verdicts) => (index, machine) => verdicts.includes(verdictOf(index, machine));
  const verdicts = new Set(DATA.machines.flatMap((machine) => Object.values(machine.changed).map(([verdict]) => verdict)));
  const noGpu = new Set(DATA.noGpu);
  shows = new Map([
    ["unexpected", inState("FKTXM")],
    ["changed", (index, machine) => index in machine.changed],
    ...["broken", "slower", "unchecked"].map((question) => [question, withVerdict(DATA.questions[question])]),
    ["never on a GPU", (index) => noGpu.has(index)],
    ["flaky", (index, machine) => machine.flaky.includes(index)],
    ["old", (index, machine) => index in machine.old],
    ...Object.entries(DATA.states).map(([letter, [words]]) => [words, inState(letter)]),
    ...[...verdicts].map((verdict) => [verdict, withVerdict([verdict])]),
  ]);
  byId("filters").append(
    choice("show", "show", [...shows.keys()]),
    choice("generation", "generation", [...new Set(DATA.machines.map((machine) => machine.generation))]),
    choice("machine", "column", DATA.machines.map((machine) => machine.name)),
    ...DATA.axes.map((axis, place) => choice(axis, axis, [...new Set(axesOf.map((cell) => cell[place]))])),
    element("label", {}, "id or reason has", element("input", { name: "text", type: "search" })),
    element("button", { type: "reset" }, "Clear"),
  );
}

// The cells that match, each with the machines on which it does.
function selection(now, machines) {
  const wanted = DATA.axes.map((axis) => now.get(axis));
  const [text, reason, cause] = [plain(now.get("text") ?? ""), plain(now.get("reason") ?? ""), now.get("cause")];
  const reasons = DATA.reasons.map(plain);
  const isShown = now.has("show") ? shows.get(now.get("show")) ?? (() => false) : () => true;
  return [...axesOf.keys()].flatMap((index) => {
    if (wanted.some((value, place) => value && axesOf[index][place] !== value)) return [];
    const named = DATA.cells[index].toLowerCase().includes(text);
    const matching = machines.filter((machine) => {
      const own = reasons[machine.reasons[index]];
      const hasCause = !cause || machine.changed[index]?.[1] === cause;
      return machine.states[index] !== "." && isShown(index, machine) && hasCause && own.startsWith(reason) && (named || own.includes(text));
    });
    return matching.length ? [[index, matching]] : [];
  });
}

function cellRow(index, machines) {
  const boxes = machines.map((machine) => {
    if (machine.states[index] === ".") return element("td", {});
    const isOld = index in machine.old;
    const notes = [verdictOf(index, machine), isOld && `from ${dayOf(machine.old[index])}`].filter(Boolean).join(", ");
    const note = verdictOf(index, machine) === "slower" ? element("span", { class: "state slower" }, `▼ ${notes}`) : element("span", { class: "note" }, notes);
    const href = address({ cell: DATA.cells[index], on: machine.name });
    return element("td", {}, element("a", { href, "data-cell": "" }, badge(machine.states[index], { isOld }), " ", note));
  });
  return element("tr", {}, element("th", { scope: "row" }, ...breakable(DATA.cells[index])), ...boxes);
}

function reasonsOf(chosen) {
  const waived = chosen.flatMap(([index, machines]) => machines.map((machine) => [machine.states[index], machine.reasons[index]]));
  const groups = [...Map.groupBy(waived.filter(([letter]) => "xs".includes(letter)), String).values()].sort((a, b) => b.length - a.length);
  const items = groups.slice(0, REASONS_SHOWN).map(({ length: count, 0: [letter, reason] }) =>
    element("li", {}, badge(letter, { count }), ` ${DATA.reasons[reason].slice(0, 300)}`));
  if (groups.length > REASONS_SHOWN) items.push(element("li", { class: "note" }, counted(groups.length - REASONS_SHOWN, "rarer reason")));
  return element("ul", { "aria-label": "Skips and xfails by reason" }, ...items);
}

function showCells(now) {
  const named = DATA.machines[machineNamed(now.get("column"))];
  if (named) byId("filters").elements.column.value = named.name;
  const machines = DATA.machines.filter((machine) =>
    (!now.has("column") || machine === named) && (now.get("generation") ?? machine.generation) === machine.generation);
  const chosen = selection(now, machines);
  const pages = Math.max(Math.ceil(chosen.length / PAGE), 1);
  const page = Math.min(Math.max(parseInt(now.get("page"), 10) || 1, 1), pages);
  const header = ["cell", ...machines.map((machine) => machine.name)].map((name) => element("th", { scope: "col" }, name));
  const rows = chosen.slice((page - 1) * PAGE, page * PAGE).map(([index]) => cellRow(index, machines));
  byId("table").replaceChildren(element("thead", {}, element("tr", {}, ...header)), element("tbody", {}, ...rows));
  byId("table").parentElement.scrollTop = 0;

  // A link from another night may name what this site lacks.
  const absent = [...byId("filters").querySelectorAll("select")].filter((each) => now.has(each.name) && !each.value);
  byId("count").textContent = [
    `${chosen.length.toLocaleString("en")} of ${counted(DATA.cells.length, "cell")}${pages > 1 ? `, page ${page} of ${pages}` : ""}`,
    now.has("cause") && "with one cause",
    now.has("reason") && "with one reason",
  ].filter(Boolean).join(", ");
  const isNarrowed = filterNames().some((name) => name !== "page" && now.has(name));
  byId("reasons").replaceChildren(
    ...absent.map(({ name }) => element("p", { class: "banner" }, `Nothing in these runs matches ${name} "${now.get(name)}".`)),
    isNarrowed ? reasonsOf(chosen) : "",
  );
  byId("pages").replaceChildren(
    page > 1 ? element("a", { href: address({ page: page - 1, cell: "", on: "" }) }, "Previous page") : "",
    page < pages ? element("a", { href: address({ page: page + 1, cell: "", on: "" }) }, "Next page") : "",
  );
}
