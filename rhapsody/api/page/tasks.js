// The list of tasks, and one task with its why and its log.

const PAGE_SIZE = 15;

class TaskList {
  constructor(source, refresh) {
    Object.assign(this, { source, pages: [null], next: null, open: null, now: 0 });
    const turn = (change) => (event) => {
      event.preventDefault();
      change();
      refresh();
    };
    byId("filters").oninput = byId("filters").onsubmit = turn(() => { this.pages = [null]; });
    byId("older").onclick = turn(() => this.next !== null && this.pages.at(-1) !== this.next && this.pages.push(this.next));
    byId("newer").onclick = turn(() => this.pages.length > 1 && this.pages.pop());
    byId("task").onclose = () => { this.open = null; };
  }

  fetch() {
    const [state, name, id] = ["state-filter", "name-filter", "id-filter"].map((field) => byId(field).value);
    return this.source.tasks({ state, name, ids: id.replace(/[^0-9]/g, ""), after: this.pages.at(-1), limit: PAGE_SIZE });
  }

  show(status, page) {
    Object.assign(this, { next: page.next, now: status.now });
    setOptions(byId("state-filter"), [["", "All states"], ...STATES.map((state) => [state, `${state} (${whole(status.tasks[state])})`])]);
    const names = new Set([...Object.keys(status.tasks_by_name), byId("name-filter").value].filter(Boolean));
    setOptions(byId("name-filter"), [["", "All names"], ...[...names].sort().map((name) => [name, name])]);
    const key = JSON.stringify([page.tasks, page.tasks.some((task) => task.state === "running") && this.now]);
    if (key !== this.shown) byId("tasks").replaceChildren(...page.tasks.map((task) => this.row(task)));
    this.shown = key;
    const first = (this.pages.length - 1) * PAGE_SIZE;
    const range = page.tasks.length ? `${whole(first + 1)} to ${whole(first + page.tasks.length)} of ${whole(page.total)}` : "No task matches";
    setText("task-count", `${range}${this.source.remark ?? ""}.${page.tasks.length ? " Pick one for its log." : ""}`);
    byId("newer").disabled = this.pages.length === 1;
    byId("older").disabled = page.next === null;
    if (this.open !== null && this.isChanging) this.showTask(this.open);
  }

  took(task) {
    const end = task.state === "running" ? Math.max(this.now, task.start) : task.end;
    return task.start && end ? duration(end - task.start) : "";
  }

  row(task) {
    const row = element("tr", "",
      element("td", "number", element("button", "", String(task.id))),
      element("td", "name", task.name),
      element("td", `state ${task.state}`, task.state),
      element("td", "wide", task.node ?? ""),
      element("td", "number", this.took(task)),
      element("td", "why wide", task.error ? task.error.message : task.state === "done" ? "" : task.why.replace(/^task \d+ (['"]).*?\1 /, "")));
    row.onclick = () => this.showTask(this.open = task.id);
    return row;
  }

  async showTask(id) {
    const [task, log] = await this.source.task(id).catch((error) => setText("trouble", error.message) ?? []);
    if (!task || this.open !== id) return;
    this.isChanging = ["waiting", "ready", "running"].includes(task.state);
    setText("task-title", `Task ${task.id}: ${task.name}`);
    setText("task-why", task.why);
    const facts = [
      ["State", task.state], ["Node", task.node], ["Cores", task.cores], ["GPUs", task.gpus], ["Attempts", task.attempts],
      ["Time", this.took(task)], ["Energy", task.joules && `${short(task.joules)} J`], ["After", task.after?.join(", ")],
    ];
    byId("task-facts").replaceChildren(...facts.filter(([, value]) => value).map(([name, value]) =>
      element("div", "", element("dt", "", name), element("dd", "", String(value)))));
    const isCommand = task.result?.returncode !== undefined && task.result?.workdir !== undefined;
    const texts = [
      ["Error", !log?.text.includes(task.error?.detail) && task.error?.detail],
      ["Result", task.result_omitted ?? (task.result == null || isCommand ? "" : JSON.stringify(task.result).slice(0, 4000))],
      [log?.offset ? `Log: the last ${whole(log.size - log.offset)} of ${whole(log.size)} bytes` : "Log",
        log ? log.text || "It has printed nothing." : "This report leaves it out. Use rhapsody logs."],
      ["Request", task.request && JSON.stringify(task.request)],
    ].filter(([, text]) => text);
    if (!byId("task").open) byId("task").showModal();
    if (this.texts === JSON.stringify(texts)) return;  // the reader may have scrolled
    this.texts = JSON.stringify(texts);
    byId("task-texts").replaceChildren(...texts.flatMap(([title, text]) => [element("h3", "", title), element("pre", "", text)]));
    for (const text of byId("task-texts").querySelectorAll("pre")) text.scrollTop = text.scrollHeight;
  }
}
