// What the site's scripts share. What a result says only ever becomes a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const dayOf = (run) => new Date(DATA.runs[run].time * 1000).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.map((child) => child ?? ""));
  return made;
}

function figure(value) {
  if (typeof value !== "number") return value;
  if (value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e12)) return value.toExponential(2);
  return value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

function breakable(id) {
  return id.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", {})]);
}

function badge(letter, { count, isOld } = {}) {
  const [words, sign, style] = DATA.states[letter];
  const text = count === undefined ? ` ${words}` : ` ${count.toLocaleString("en")} ${words}`;
  return element("span", { class: `state ${style}${isOld ? " old" : ""}` }, element("span", { "aria-hidden": "true" }, sign), text);
}

function choice(title, name, values, blank = "all") {
  const options = values.map((value) => element("option", { value }, value));
  return element("label", {}, title, element("select", { name }, blank && element("option", { value: "" }, blank), ...options));
}

// By the name that it has today, or by one that it had before an upgrade of torch. Otherwise -1.
function machineNamed(name) {
  const today = DATA.machines.findIndex((machine) => machine.name === name);
  return today >= 0 ? today : DATA.machines.findIndex((machine) => machine.formerly.includes(name));
}

const files = new Map();

function loaded(name, value) {
  files.get(name)?.resolve(value);
}

// A file that fails is forgotten, so that the next call tries it again.
function load(name) {
  if (!files.has(name)) {
    const file = {};
    file.promise = new Promise((resolve, reject) => Object.assign(file, { resolve, reject }));
    file.promise.catch(() => files.delete(name));
    files.set(name, file);
    const script = element("script", { src: `cells/${name}.js` });
    script.onload = script.onerror = () => file.reject(new Error(`The file cells/${name}.js did not load.`));
    document.head.append(script);
  }
  return files.get(name).promise;
}

function failureToLoad(error, retry) {
  const button = element("button", { type: "button" }, "Try again");
  button.addEventListener("click", retry);
  return element("p", { class: "banner", role: "alert" }, `${error.message} `, button);
}
