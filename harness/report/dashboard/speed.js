// The section Speed: each benchmark's latency and throughput, and each machine's trends.
"use strict";

const MOST_LINES = 60;
const timedMachines = () => [...DATA.machines.keys()].filter((place) => DATA.machines[place].timed);

function buildSpeedFilters() {
  byId("benchmarks").hidden = !timedMachines().length;
  byId("speed-filters").append(
    choice("machine", "timed", timedMachines().map((place) => DATA.machines[place].name), ""),
    element("label", {}, "id has", element("input", { name: "benchmark", type: "search" })),
  );
}

async function showSpeed(now) {
  showTrends();
  const isSlower = (place, index) => DATA.machines[place].changed[index]?.[0] === "slower";
  const hasSlower = (place) => Object.keys(DATA.machines[place].changed).some((index) => isSlower(place, index));
  const place = now.has("timed") ? machineNamed(now.get("timed")) : timedMachines().find(hasSlower) ?? timedMachines()[0];
  const [plots, machine] = [byId("speed-plots"), DATA.machines[place]];
  byId("speed-count").textContent = now.has("timed") && !machine ? `This site has no machine "${now.get("timed")}".` : "";
  if (!machine) return plots.replaceChildren();
  byId("speed-filters").elements.timed.value = machine.name;
  let times;
  try {
    times = await load(`speed-${place}`);
  } catch (error) {
    return plots.replaceChildren(failureToLoad(error, () => showSpeed(state())));
  }
  const text = (now.get("benchmark") ?? "").toLowerCase();
  const chosen = [...DATA.cells.keys()].filter((index) => Object.hasOwn(times, DATA.cells[index]) && DATA.cells[index].toLowerCase().includes(text));
  const slower = chosen.filter((index) => isSlower(place, index));
  const drawn = [...new Set([...slower, ...chosen])].slice(0, MOST_LINES).reverse();
  const isFew = drawn.length <= 8;
  plots.replaceChildren();
  for (const [title, column] of [["Latency (µs)", 1], ["Throughput (TFLOP/s)", 2]]) {
    const series = drawn.map((index) => ({
      name: DATA.cells[index],
      points: times[DATA.cells[index]].map((point) => [point[0], point[column]]),
      tone: isFew || !slower.length ? undefined : slower.includes(index) ? "slow" : "dim",
    }));
    const onPick = (cell) => openCell(cell, machine.name);
    timePlot(plots, title, series, { upgrades: machine.upgrades, logarithmic: true, height: 340, key: isFew, onPick });
  }
  byId("speed-count").textContent = !plots.children.length ? "No such benchmark has run twice on this machine." : [
    `${counted(chosen.length, "benchmark")}${chosen.length > MOST_LINES ? `, of which ${MOST_LINES} are drawn` : ""}.`,
    slower.length && !isFew ? `The coloured lines are slower: ${slower.length}.` : "",
    "Point at a line for its cell and versions, and click it to open the cell.",
  ].join(" ");
}

function showTrends() {
  const [plots, upgrades] = [byId("trends"), DATA.machines.flatMap((machine) => machine.upgrades)];
  plots.replaceChildren();
  for (const title of Object.keys(DATA.machines[0]?.trends ?? {})) {
    const series = DATA.machines.map((machine, place) => ({ name: machine.name, points: machine.trends[title], place }));
    timePlot(plots, title, series, { upgrades, key: true, logarithmic: title.startsWith("Time") });
  }
  if (!plots.children.length) plots.append(element("p", { class: "note" }, "No machine has run twice yet."));
}
