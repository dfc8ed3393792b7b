// Where the page gets its data: from the API, or from what a report holds.

class Refused extends Error {}

class Api {
  isLive = true;

  async get(path, query = {}) {
    const given = Object.entries(query).filter(([, value]) => value !== null && value !== "");
    const reply = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
      headers: { Authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem("token"))}` },
      signal: AbortSignal.timeout(20000),
    });
    const body = await reply.json();
    if (!reply.ok) throw new (reply.status === 401 ? Refused : Error)(body.error.message);
    return body;
  }

  status() { return this.get("status"); }
  timeline(run) { return this.get("timeline", { run }); }
  tasks(query) { return this.get("tasks", { ...query, order: "desc" }); }
  task(id) { return Promise.all([this.get(`tasks/${id}`), this.get(`tasks/${id}/logs`)]); }
}

class Report {
  isLive = false;

  constructor(data) {
    const all = sum(Object.values(data.status.tasks));
    this.data = data;
    this.remark = all > data.tasks.length ? `. This report lists the first failures and the latest of ${counted(all, "task")}` : "";
  }

  async status() { return this.data.status; }

  async timeline(run) {
    const { timelines } = this.data, found = timelines.find((one) => String(one.run) === run) ?? timelines.at(-1);
    return { ...found, runs: found.runs.slice(-timelines.length) };
  }

  async tasks({ state, name, ids, after, limit }) {
    const found = this.data.tasks.filter((task) =>
      (!state || task.state === state) && (!name || task.name === name) && (!ids || task.id === Number(ids)));
    const rest = found.filter((task) => after === null || task.id < after);
    return { tasks: rest.slice(0, limit), total: found.length, next: rest.length > limit ? rest[limit - 1].id : null };
  }

  async task(id) { return [this.data.tasks.find((task) => task.id === id), this.data.logs[id]]; }
}
