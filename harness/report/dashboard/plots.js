// A plot over time. A series is a name and points of [run, value].
"use strict";

const HALF_A_DAY = 12 * 3600;

function timePlot(parent, title, series, { upgrades = [], logarithmic = false, height = 220, key = false, onPick } = {}) {
  series = series.filter(({ points }) => points.some(([, value]) => value !== null));
  if (!series.some(({ points }) => points.length > 1)) return;
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const palette = colour("series").split(" ");
  const colours = series.map((each, index) => (each.tone ? colour(each.tone) : palette[(each.place ?? index) % palette.length]));
  const times = [...new Set(series.flatMap(({ points }) => points.map(([run]) => DATA.runs[run].time)))].sort((a, b) => a - b);
  const byTime = series.map(({ points }) => new Map(points.map((point) => [DATA.runs[point[0]].time, point])));
  const columns = byTime.map((points) => times.map((time) => {
    const value = points.get(time)?.[1] ?? null;
    return logarithmic && !(value > 0) ? null : value;
  }));
  const marks = [...Map.groupBy(upgrades, ([run, words]) => `${dayOf(run)} ${words}`).values()].map(([first]) => first);
  const tip = element("div", { class: "tip", role: "tooltip", hidden: "" });
  const holder = element("figure", { role: "img", "aria-label": title }, element("figcaption", {}, title), tip);
  parent.append(holder);
  let under = null;

  function nearest(plot) {
    const { left, top } = plot.cursor;
    let best = null;
    columns.forEach((values, which) => values.forEach((value, index) => {
      if (value === null) return;
      const [x, y] = [plot.valToPos(times[index], "x"), plot.valToPos(value, "y")];
      const distance = Math.hypot(x - left, y - top);
      if (!best || distance < best.distance) best = { distance, which, x, y, value, run: byTime[which].get(times[index])[0] };
    }));
    return left < 0 ? null : best;
  }

  function point(plot) {
    under = nearest(plot);
    tip.hidden = !under;
    if (!under) return;
    const { date, versions, time } = DATA.runs[under.run];
    const changes = marks.filter(([run]) => Math.abs(DATA.runs[run].time - time) < HALF_A_DAY);
    tip.replaceChildren(
      element("strong", {}, series[under.which].name),
      element("div", {}, `${title}: ${figure(under.value)}`),
      element("div", { class: "note" }, `${date}; ${versions}`),
      ...changes.map(([, words]) => element("div", { class: "versions" }, `That night: ${words}`)),
    );
    const [x, y] = [plot.over.offsetLeft + under.x, plot.root.offsetTop + plot.over.offsetTop + under.y];
    tip.style.left = `${Math.max(0, Math.min(x - tip.offsetWidth / 2, holder.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y + 14}px`;
  }

  function markUpgrades({ ctx, bbox, ...plot }) {
    const ratio = devicePixelRatio;
    ctx.save();
    Object.assign(ctx, { strokeStyle: colour("dim"), fillStyle: colour("text"), lineWidth: ratio, textBaseline: "bottom", textAlign: "left", font: `${11 * ratio}px system-ui, sans-serif` });
    ctx.setLineDash([4 * ratio, 4 * ratio]);
    let free = 0;
    for (const [run, words] of marks.toSorted(([a], [b]) => a - b)) {
      const x = plot.valToPos(DATA.runs[run].time, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      const label = words.split(", ")[0].replace(/ \S+ →/, "");
      const width = ctx.measureText(label).width;
      const start = Math.min(x - width / 2, ctx.canvas.width - width);
      if (start < free) continue; // the pointer still shows it
      ctx.fillText(label, start, bbox.top - 2 * ratio);
      free = start + width + 8 * ratio;
    }
    ctx.restore();
  }

  const axis = { stroke: colour("dim"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const day = (time) => new Date(time * 1000).toLocaleString("en", { month: "short", day: "numeric", timeZone: "UTC" });
  const plot = new uPlot({
    width: holder.clientWidth,
    height,
    padding: [20, 20, 0, 0],
    legend: { show: false },
    cursor: { x: false, y: false, points: { show: false }, drag: { x: false } },
    tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
    scales: {
      x: { range: (_, low, high) => [low - HALF_A_DAY, high + HALF_A_DAY] },
      y: logarithmic ? { distr: 3, range: (_, low, high) => [low / 1.15, high * 1.15] } : { range: (_, __, high) => [0, 1.12 * high || 1] },
    },
    axes: [
      { ...axis, size: 28, space: 64, incrs: [1, 2, 4, 7, 14, 28, 91, 364].map((days) => 2 * days * HALF_A_DAY), values: (_, ticks) => ticks.map(day) },
      { ...axis, size: 58, values: (_, ticks) => ticks.map(figure), ...(logarithmic && { splits: logTicks, filter: (_, ticks) => ticks }) },
    ],
    series: [{}, ...series.map((each, index) => ({
      stroke: colours[index], width: each.tone === "dim" ? 1 : 1.75, alpha: each.tone === "dim" ? 0.6 : 1, spanGaps: true,
      points: { show: each.points.length < 10, size: 5, fill: colours[index] },
    }))],
    hooks: { setCursor: [point], draw: [markUpgrades] },
  }, [times, ...columns], holder);
  new ResizeObserver(() => holder.clientWidth && plot.setSize({ width: holder.clientWidth, height })).observe(holder);
  plot.over.addEventListener("click", () => under && onPick?.(series[under.which].name));
  if (key) holder.append(element("div", { class: "key" }, ...series.map(({ name }, index) => {
    const sample = element("span", { "aria-hidden": "true" }, "━ ");
    sample.style.color = colours[index];
    return element("span", {}, sample, name);
  })));
}

function logTicks(_, __, low, high) {
  const span = high / low;
  const steps = span > 300 ? [1] : span > 20 ? [1, 3] : span > 4 ? [1, 2, 5] : span > 2 ? [1, 1.5, 2, 3, 5, 7] : [1, 1.1, 1.2, 1.4, 1.7, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += 1) ticks.push(...steps.map((step) => step * 10 ** power));
  return ticks.filter((tick) => tick >= low && tick <= high);
}
