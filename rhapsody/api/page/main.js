// Asks for a token, and keeps the page up to date.

const REFRESH_MILLISECONDS = 2000;

const embedded = JSON.parse(byId("report").textContent);
const source = embedded ? new Report(embedded) : new Api();
const list = new TaskList(source, refresh);
let timer, latest, serial = 0;

function askForToken(trouble) {
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  setText("trouble", trouble);
}

async function refresh() {
  clearTimeout(timer);
  if (source.isLive && !sessionStorage.getItem("token")) return askForToken("");
  const ours = ++serial;
  try {
    const [status, timeline, page] = await Promise.all([source.status(), source.timeline(byId("job").value), list.fetch()]);
    if (ours !== serial) return;
    byId("login").hidden = true;
    document.querySelector("main").hidden = false;
    setText("trouble", "");
    showOverview(...latest = [status, timeline]);
    list.show(status, page);
  } catch (error) {
    if (ours !== serial) return;
    if (error instanceof Refused) return askForToken("That is not one of this job's tokens.");
    setText("run-state", "no answer");
    byId("run-state").className = "state";
    setText("trouble", `The run does not answer (${error.message}). If its job has ended, rhapsody report DIR writes this page as a file.`);
  }
  if (source.isLive && !document.hidden) timer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

// A browser sends the part after # to no server.
function takeTokenFromAddress() {
  const token = source.isLive && new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
  refresh();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim().replace(/^"|",?$/g, ""));
  byId("token").value = "";
  refresh();
};
byId("job").onchange = refresh;
document.onvisibilitychange = () => document.hidden || refresh();
window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => latest && showOverview(...latest);
window.onhashchange = takeTokenFromAddress;
takeTokenFromAddress();
