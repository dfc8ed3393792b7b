// Numbers in words, and elements. Text from a run only ever becomes a text node.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function setText(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

// Left alone if nothing has changed, or an open list would close at each refresh.
function setOptions(select, options) {
  const key = JSON.stringify(options), chosen = select.value;
  if (select.dataset.key === key || document.activeElement === select) return;
  select.dataset.key = key;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

const whole = (number) => Math.round(number).toLocaleString("en");
const short = (number) => number >= 100 ? whole(number) : String(Number(number.toPrecision(number < 1 ? 2 : 3)));
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
const watts = (w) => w >= 1e6 ? `${short(w / 1e6)}\u00a0MW` : w >= 1e3 ? `${short(w / 1e3)}\u00a0kW` : `${short(w)}\u00a0W`;

function duration(seconds) {
  if (seconds === 0) return "0";
  if (seconds < 0.9995) return `${short(seconds * 1000)}\u00a0ms`;
  if (seconds < 59.95) return `${short(seconds)}\u00a0s`;
  const [size, large, part, small] = seconds < 3599.5 ? [60, "min", 1, "s"] : [60, "h", 60, "min"];
  const parts = Math.round(seconds / part);
  return `${Math.floor(parts / size)} ${large}` + (parts % size ? ` ${parts % size} ${small}` : "");
}

// All amounts of one run are in the unit that suits their total.
function coreTime(coreSeconds, total) {
  const [size, unit] = total >= 3600 ? [3600, "core-hours"] : total >= 600 ? [60, "core-minutes"] : [1, "core-seconds"];
  return `${short(coreSeconds / size)} ${unit}`;
}
