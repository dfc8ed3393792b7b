// Drawing on canvases whose x axis is the time since a run began.

const PALETTE = ["#2a78d6", "#eb8a1e", "#1a9e77", "#cc5fa3", "#7a5cd0", "#d6b600", "#4fc0e8", "#b5482f"];
const OTHER_COLOUR = "#8b93a1";
const AXIS_HEIGHT = 22;
const TIME_STEPS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 604800];

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

class Plot {
  constructor(canvas, timeline, height, left) {
    canvas.style.height = `${height + AXIS_HEIGHT}px`;
    const scale = window.devicePixelRatio || 1;
    canvas.width = Math.round(canvas.clientWidth * scale);
    canvas.height = Math.round((height + AXIS_HEIGHT) * scale);
    Object.assign(this, { canvas, timeline, height, left, scale, width: canvas.clientWidth - left });
    this.seconds = Math.max(timeline.seconds, 1e-3);
    this.pen = canvas.getContext("2d");
    this.pen.scale(scale, scale);
    this.pen.font = "12px system-ui, sans-serif";
    this.pen.textBaseline = "middle";
    this.drawAxis();
  }

  // On a device pixel, or seams would show between bins.
  x(seconds) {
    return Math.round((this.left + this.width * Math.min(seconds / this.seconds, 1)) * this.scale) / this.scale;
  }

  edges(bin) {
    return [this.x(bin * this.timeline.bin_seconds), this.x((bin + 1) * this.timeline.bin_seconds)];
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
  }

  label(text, x, y, align) {
    Object.assign(this.pen, { fillStyle: themed("faint"), textAlign: align });
    this.pen.fillText(text, x, y);
  }

  drawAxis() {
    const step = TIME_STEPS.find((one) => this.width * one / this.seconds >= 75) || TIME_STEPS.at(-1);
    for (let tick = 0; tick * step <= this.seconds; tick++) {
      const x = this.x(tick * step);
      this.box(themed("line"), x, this.height, 1, 4);
      if (x < this.left + this.width - 24) this.label(duration(tick * step), x, this.height + 13, "center");
    }
  }

  explain(describe) {
    const tip = byId("tip");
    this.canvas.onpointerleave = () => { tip.hidden = true; };
    this.canvas.onpointermove = this.canvas.onpointerdown = (event) => {
      const seconds = (event.offsetX - this.left) / this.width * this.seconds;
      const lines = seconds >= 0 && describe(Math.floor(seconds / this.timeline.bin_seconds), event.offsetY);
      setText("tip", lines ? [`at ${duration(seconds)}`, ...lines].join("\n") : "");
      tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8), 0)}px`;
      tip.style.top = `${event.clientY + 16}px`;
    };
  }
}

function drawNodes(canvas, timeline, colours, titles) {
  const { rows } = timeline, gap = rows.length > 8 ? 2 : 4;
  const pitch = Math.max(16, Math.min(Math.floor(200 / rows.length), 110));
  const names = rows.map((row) => row.nodes.join(" to ") + (row.lost ? ` (${row.nodes.length > 1 ? `${row.lost} ` : ""}lost)` : ""));
  const most = canvas.clientWidth < 500 ? 9 : 26;
  const labels = names.map((name) => name.length > most ? `…${name.slice(1 - most)}` : name);
  const plot = new Plot(canvas, timeline, rows.length * pitch, 12 + 7.2 * Math.max(2, ...labels.map((one) => one.length)));
  rows.forEach((row, number) => {
    const top = number * pitch, height = pitch - gap, stacked = [];
    plot.box(themed("track"), plot.left, top, plot.width, height);
    plot.label(labels[number], plot.left - 8, top + height / 2, "right");
    row.percents.forEach((percents, name) => percents.forEach((share, bin) => {
      const [from, to] = plot.edges(bin), below = stacked[bin] || 0, above = stacked[bin] = Math.min(below + share, 100);
      plot.box(colours[name], from, top + height * (1 - above / 100), to - from, height * (above - below) / 100);
    }));
  });
  plot.explain((bin, y) => {
    const row = rows[Math.floor(y / pitch)];
    const shares = row?.percents.flatMap((percents, name) => percents[bin] ? [`${titles[name]}: ${percents[bin]}% of the cores`] : []);
    return row && [`on ${names[rows.indexOf(row)]}`, ...(shares.length ? shares : ["idle"])];
  });
}

// `values` are filled, and `limits` are a dashed line. Either may have gaps.
function drawSeries(canvas, timeline, { values, limits = [], limitName, top, format }) {
  const plot = new Plot(canvas, timeline, 104, 58), pen = plot.pen;
  const ceiling = top || roundUp(Math.max(...values, ...limits));
  const y = (value) => plot.height - (plot.height - 8) * Math.min(value / ceiling, 1);
  for (const level of [0, ceiling / 2, ceiling]) {
    plot.box(themed("line"), plot.left, Math.round(y(level)), plot.width, 1);
    plot.label(format(level), plot.left - 8, Math.min(y(level), plot.height - 5), "right");
  }
  values.forEach((value, bin) => {
    const [from, to] = plot.edges(bin);
    if (value) plot.box(themed("series"), from, y(value), to - from, plot.height - y(value));
  });
  pen.beginPath();
  limits.forEach((limit, bin) => {
    if (limit === null) return;
    const [from, to] = plot.edges(bin);
    pen[(limits[bin - 1] ?? null) === null ? "moveTo" : "lineTo"](from, y(limit));
    pen.lineTo(to, y(limit));
  });
  Object.assign(pen, { strokeStyle: themed("bad"), lineWidth: 2 });
  pen.setLineDash([6, 4]);
  pen.stroke();
  plot.explain((bin) => (values[bin] ?? null) !== null && [
    format(values[bin]), ...((limits[bin] ?? null) === null ? [] : [`${limitName}: ${format(limits[bin])}`]),
  ]);
}

function roundUp(value) {
  if (!(value > 0)) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 12].find((step) => step * power >= value * 1.02);
}
