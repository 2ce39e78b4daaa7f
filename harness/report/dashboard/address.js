// All of the site's state is in its address, after the "#", so a view can be shared as a link.
"use strict";

const tabs = [...document.querySelectorAll("[data-tab]")];
let drawn = null; // the address that the sections show, without its open cell
let isTyping = false;

function state() {
  const hash = location.hash.slice(1);
  return new URLSearchParams(hash.includes("=") || !hash ? hash : { tab: hash });
}

function address(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) {
    if (value) next.set(name, value);
    else next.delete(name);
  }
  return `#${next}`;
}

function go(changes, { replace = false, mark = null } = {}) {
  history[replace ? "replaceState" : "pushState"](mark, "", address(changes));
  follow();
}

// An open cell is one entry of the browser's history, which closing it takes away again.
function openCell(cell, on) {
  const isOpen = state().has("cell");
  go({ cell, on }, { replace: isOpen, mark: isOpen ? history.state : "opened here" });
}

function follow() {
  const now = state();
  const view = address({ cell: "", on: "" });
  if (view !== drawn) {
    drawn = view;
    const known = tabs.some((link) => link.dataset.tab === now.get("tab"));
    const tab = known ? now.get("tab") : filterNames().some((name) => now.has(name)) ? "cells" : "overview";
    for (const link of tabs) {
      const isCurrent = link.dataset.tab === tab;
      if (isCurrent && byId(tab).hidden) scrollTo(0, 0);
      byId(link.dataset.tab).hidden = !isCurrent;
      link.ariaCurrent = isCurrent ? "page" : null;
    }
    for (const control of document.querySelectorAll("form [name]")) {
      const value = now.get(control.name) ?? "";
      if (control.value !== value) control.value = value;
    }
    if (tab === "cells") showCells(now);
    if (tab === "speed") showSpeed(now);
  }
  if (now.has("cell")) showDetails(now.get("cell"), now.get("on") ?? now.get("column"));
  else byId("details").close();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-cell], a[data-tab]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const wanted = new URLSearchParams(link.hash.slice(1));
  if (link.dataset.tab) go({ tab: link.dataset.tab });
  else openCell(wanted.get("cell"), wanted.get("on"));
});

byId("details").addEventListener("close", () => {
  if (byId("details").open || !state().has("cell")) return;
  if (history.state) history.back();
  else go({ cell: "", on: "" }, { replace: true });
});

for (const form of document.forms) {
  const tab = form.closest("section").id;
  form.addEventListener("input", ({ target }) => {
    go({ [target.name]: target.value, tab, page: "" }, { replace: isTyping && target.type === "search" });
    isTyping = target.type === "search";
  });
  form.addEventListener("focusout", () => { isTyping = false; });
  form.addEventListener("reset", () => go({ ...Object.fromEntries(filterNames().map((name) => [name, ""])), tab }));
  form.addEventListener("submit", (event) => event.preventDefault());
}

const stale = byId("stale");
const staleSeconds = (Date.now() - Date.parse(stale.dataset.newest)) / 1000;
stale.hidden = staleSeconds < Number(stale.dataset.seconds);
stale.textContent = `The newest run is ${staleSeconds < 72 * 3600 ? counted(Math.round(staleSeconds / 3600), "hour") : counted(Math.round(staleSeconds / 86400), "day")} old.`;

addEventListener("popstate", follow);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  drawn = null; // the plots have their colours in their pixels
  follow();
});
buildFilters();
buildSpeedFilters();
follow();
