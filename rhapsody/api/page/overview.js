// All above the list of tasks.

const STATES = ["running", "ready", "waiting", "done", "failed", "cancelled"];
const KINDS = { work: "at work", idle: "idle", lost: "held, but not at work" };
const colourOfName = new Map();

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const coreSeconds = (shares, kind) => sum(shares.filter((one) => !kind || one.kind === kind).map((one) => one.core_seconds));

function showHeader(status, timeline) {
  const name = status.run_dir.split("/").at(-1);
  document.title = `${name} · Rhapsody`;
  setText("run-name", name);
  setText("run-state", status.state);
  byId("run-state").className = `state ${status.state.replaceAll(" ", "-")}`;
  const label = (one) => `${one.run}, from ${new Date(one.started * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`;
  const earlier = timeline.runs.slice(0, -1).reverse().map((one) => [String(one.run), label(one)]);
  setOptions(byId("job"), [["", `${status.run} (latest)`], ...earlier]);
  byId("job-choice").hidden = !earlier.length;
  const lost = Object.entries(status.lost_nodes).map(([node, cause]) => `lost node ${node}: ${cause}`);
  const remarks = [status.cause && `it ended, since ${status.cause}`, status.waiting_for, ...lost.slice(0, 3)];
  setText("waiting", remarks.filter(Boolean).map((text) => text[0].toUpperCase() + text.slice(1)).join(". "));
}

function showTiles(status, timeline) {
  const { tasks, total, free } = status, all = sum(Object.values(tasks));
  const others = STATES.filter((state) => tasks[state] && state !== "done").map((state) => `${whole(tasks[state])}\u00a0${state}`);
  const offered = coreSeconds(timeline.shares), nodes = `on ${counted(total.nodes, "node")}`;
  const atWork = coreSeconds(timeline.shares, "work"), stopped = coreSeconds(timeline.shares.filter((one) => one.cause === "stopped"));
  const stoppedShare = stopped > offered / 50 ? `; ${percent(stopped / offered)} was stopped early` : "";
  const otherRuns = timeline.runs.filter((one) => one.run !== timeline.run), inAll = offered + sum(otherRuns.map((one) => one.core_seconds));
  const source = status.watts_are_estimated ? "estimated" : "measured";
  const budget = status.budget_watts === null ? source : `${source}; budget ${watts(status.budget_watts)}`;
  const tiles = [
    ["Tasks done", `${whole(tasks.done)} of ${whole(all)}`, others.join(", ")],
    free ? ["Cores in use", `${whole(total.cores - free.cores)} of ${whole(total.cores)}`, nodes] : ["Cores", whole(total.cores), nodes],
    total.gpus && (free?.gpus == null ? ["GPUs", whole(total.gpus), ""] : ["GPUs in use", `${short(total.gpus - free.gpus)} of ${total.gpus}`, ""]),
    offered && ["Core time at work", percent(atWork / offered), `of ${coreTime(offered, offered)}${stoppedShare}`],
    otherRuns.length && inAll && [`At work in all ${timeline.runs.length} jobs`,
      percent((atWork + sum(otherRuns.map((one) => one.at_work))) / inAll), `of ${coreTime(inAll, inAll)}`],
    status.watts !== null ? ["Power", watts(status.watts), budget]
      : status.joules && ["Mean power", watts(status.joules / status.elapsed), budget],
    timeline.run !== status.run ? [`Job ${timeline.run} ran for`, duration(timeline.seconds), ""]
      : status.time_left === null ? [free ? "Running for" : "Ran for", duration(status.elapsed), ""]
      : ["Time left", duration(status.time_left), `after ${duration(status.elapsed)}`],
  ];
  byId("tiles").replaceChildren(...tiles.filter(Boolean).map(([title, figure, remark]) =>
    element("div", "", element("span", "hint", title), element("b", "", figure), element("span", "hint", remark))));
}

// A name keeps its colour for as long as it is shown.
function coloursOf(titles) {
  for (const title of colourOfName.keys()) if (!titles.includes(title)) colourOfName.delete(title);
  return titles.map((title) => {
    if (title === null) return OTHER_COLOUR;
    const taken = [...colourOfName.values()];
    if (!colourOfName.has(title)) colourOfName.set(title, PALETTE.find((colour) => !taken.includes(colour)));
    return colourOfName.get(title);
  });
}

function showNodes(timeline) {
  const names = timeline.names.map((one) => one.is_service ? `${one.name} (service)` : one.name);
  const colours = coloursOf(names), titles = names.map((name) => name ?? "all other names");
  byId("legend").replaceChildren(...titles.map((title, number) => {
    const swatch = element("span", "swatch");
    swatch.style.background = colours[number];
    return element("li", "", swatch, title);
  }));
  drawNodes(byId("nodes"), timeline, colours, titles);
}

function showCharts(status, timeline) {
  const { cores, gpus, power } = timeline;
  const charts = [
    ["Cores in use", `The allocation has ${whole(cores.total)}.`, { values: cores.used, top: cores.total, format: short }],
    gpus.total && ["GPUs in use", `The allocation has ${whole(gpus.total)}.`, { values: gpus.used, top: gpus.total, format: short }],
    power && ["Power", power.budget.some(Boolean) ? "The dashed line is the budget." : "There is no budget.",
      { values: power.watts, limits: power.budget, limitName: "budget", format: watts }],
  ].filter(Boolean);
  const services = timeline.run === status.run ? status.services : {};
  for (const [name, series] of Object.entries(timeline.services)) {
    const now = Object.hasOwn(services, name) && services[name];
    const replicas = !now ? "" : now.wanted ? `${now.ready} of ${counted(now.wanted, "replica")} ready` : now.cause ? `It ${now.cause.split("\n")[0].slice(0, 200)}` : `It is ${now.state}.`;
    const answered = now?.answered ? `${counted(now.answered, "call")}, ${duration(now.mean_seconds)} on average` : "";
    charts.push([`Service ${name}: calls in its queue`, replicas, { values: series.queued, top: 2 * Math.ceil(roundUp(Math.max(...series.queued)) / 2), format: short }]);
    charts.push([`Service ${name}: time to answer`, answered, { values: series.seconds, format: duration }]);
  }
  const holder = byId("charts");
  while (holder.children.length > charts.length) holder.lastChild.remove();
  while (holder.children.length < charts.length) {
    holder.append(element("section", "card", element("h2"), element("p", "hint"), element("canvas")));
  }
  charts.forEach(([title, remark, series], number) => {
    const [heading, hint, canvas] = holder.children[number].children;
    heading.textContent = canvas.ariaLabel = title;
    hint.textContent = remark || "\u00a0";
    canvas.role = "img";
    drawSeries(canvas, timeline, series);
  });
}

function showShares(timeline) {
  const { shares } = timeline, offered = coreSeconds(shares);
  byId("shares-summary").replaceChildren(...Object.entries(offered ? KINDS : {}).map(([kind, words]) =>
    element("li", "", element("span", `swatch ${kind}`), `${percent(coreSeconds(shares, kind) / offered)} ${words}`)));
  const notable = shares.filter((share) => share.core_seconds >= offered / 1000);
  byId("shares").replaceChildren(...Object.keys(KINDS).flatMap((kind) => notable.filter((share) => share.kind === kind)).map((share) => {
    const part = share.core_seconds / offered, fill = element("div", share.kind);
    fill.style.width = `${100 * part}%`;
    const advice = part >= 0.03 && share.advice ? [element("span", "hint", share.advice)] : [];
    return element("li", "", element("div", "", share.kind === "idle" ? `Idle: ${share.label[0].toLowerCase()}${share.label.slice(1)}` : share.label, ...advice),
      element("div", "bar", fill), element("span", "number", percent(part)), element("span", "number hint", coreTime(share.core_seconds, offered)));
  }));
}

function showOverview(status, timeline) {
  showHeader(status, timeline);
  showTiles(status, timeline);
  showNodes(timeline);
  showCharts(status, timeline);
  showShares(timeline);
}
