// The overview, the two lists, and moving between views.

function overviewView() {
  const { tiles, rescues, trend, period, causes } = data.overview;
  const series = (label, key, fill, line) =>
    ({ label, fill, line, values: trend.map((point) => point[key] ?? null) });
  const over = (title, format, ...all) => card([title, h("small", `by ${period}`)], chart({
    title: `${title} by ${period}. The table below gives the figures.`,
    labels: trend.map((point) => point.label), format, series: all,
    tick: (label) => label.slice(period === "hour" ? 11 : 5),
  }));
  const top = data.overview.findings;
  const held = data.leftOut && h("small", `in the ${count(data.runs.length)} runs of this page`);
  return [
    h(".tiles", tiles.map(([label, value, note]) =>
      h(".card", h("span.muted", label), h("b", value), h("span.muted", note)))),
    h(".row.lead",
      card("Top findings",
        top.length ? findings(top, ({ run, span }) => runLink(run, span)) : aside("Nothing stands out."),
        rescues.length && [h("h2", "Rescued runs"), facts(rescues)]),
      card(["Cost by cause", held], causes.length ? bars(causes) : aside("No priced calls."))),
    h(".row.pairs",
      over("Runs", count, series("completed", "good", "good-fill"), series("recovered", "warn", "warn-fill"),
        series("did not finish", "bad", "bad-fill"), series("running or cancelled", "note", "other")),
      over("Cost", money, series("cost", "cost", "model")),
      over("Reliability", share, series("completion rate", "completion", "good-fill", true),
        series("loop rate", "loops", "bad-fill", true)),
      over("Cost per run", money, series("median", "median", "model", true),
        series("95th percentile", "p95", "agent", true))),
    comparison(),
    aside(data.leftOut),
  ];
}

/** Agents, versions, environments or periods side by side. */
function comparison() {
  const { tables, headers } = data.overview;
  const holder = h(".card.flush");
  const buttons = Object.keys(tables).map((key) => h("button", { onclick: () => show(key) }, `By ${key}`));
  function show(key) {
    buttons.forEach((button) => (button.ariaPressed = button.textContent === `By ${key}`));
    holder.replaceChildren(h("table",
      h("thead", h("tr", h("th", key), headers.map((header) => h("th.number", header)))),
      h("tbody", tables[key].map(([name, ...cells]) =>
        h("tr", h("td", text(name)), cells.map((cell) => h("td.number", cell)))))));
  }
  show(Object.keys(tables)[0]);
  return [h(".controls", buttons), holder];
}

const NUMBERS = { turns: "Turns", tools: "Tools", tokens: "Tokens", cost: "Cost", time: "Time" };
// Kept while the reader looks at a run and comes back.
const listState = { search: "", agent: "", environment: "", outcome: "", sort: "started", down: true };

function runsView() {
  const body = h("tbody");
  const tally = h("span.muted", { role: "status" });
  const sortable = (key, label, selector) => h(selector, { "data-key": key }, h("button", {
    onclick() {
      Object.assign(listState, { sort: key, down: listState.sort !== key || !listState.down });
      update();
    },
  }, label));
  const head = h("tr",
    h("th", "Agent"), h("th", "Outcome"), sortable("started", "Started", "th"), h("th", "Environment"),
    h("th", "Session"), Object.entries(NUMBERS).map(([key, label]) => sortable(key, label, "th.number")),
    h("th", "Run"));

  function update() {
    const { search, sort, down } = listState;
    const words = search.toLowerCase().split(/\s+/);
    const runs = data.runs.filter((run) => {
      const all = Object.values(run).filter((value) => typeof value === "string").join(" ").toLowerCase();
      return words.every((word) => all.includes(word))
        && ["agent", "environment", "outcome"].every((key) => !listState[key] || listState[key] === run[key]);
    }).sort((a, b) => (a[sort][1] - b[sort][1]) * (down ? -1 : 1));
    for (const cell of head.children) {
      cell.ariaSort = cell.dataset.key === sort ? (down ? "descending" : "ascending") : null;
    }
    tally.textContent = `${count(runs.length)} of ${count(data.runs.length)}`;
    body.replaceChildren(...runs.map(runRow));
  }

  function control(tag, key, attributes, ...children) {
    const oninput = (event) => { listState[key] = event.target.value; update(); };
    return Object.assign(h(tag, { ...attributes, oninput }, children), { value: listState[key] });
  }

  const menu = (key) => control("select", key, { "aria-label": key },
    h("option", { value: "" }, `Any ${key}`),
    [...new Set(data.runs.map((run) => run[key]))].filter(Boolean).sort()
      .map((value) => h("option", { value }, value)));
  const search = control("input", "search", {
    type: "search", dir: "auto", "aria-label": "Search", placeholder: "Search agent, session, user or id",
  });
  update();
  return [
    h(".controls", search, menu("agent"), menu("environment"), menu("outcome"), tally),
    aside(data.leftOut),
    h(".card.flush", h("table", h("thead", head), body)),
  ];
}

function runRow(run) {
  const href = runLink(run.id);
  return linkedRow(href, [
    h("td", h("a", { href }, text(run.agent)), " ", h("bdi.muted", run.version)),
    h("td", badge(run.tone, run.outcome)),
    h("td", run.started[0]), h("td", text(run.environment)), h("td", text(run.session)),
    Object.keys(NUMBERS).map((key) => h("td.number", run[key][0])),
    h("td.mono.muted", text(run.id.slice(0, 12))),
  ]);
}

function failuresView() {
  const { rows, leftOut } = data.failures;
  if (!rows.length) return [empty("No failures in these runs.")];
  const numbers = { count: "Times", runs: "Runs", finished: "Finished", lost: "Lost" };
  return [
    aside("Lost is what the runs that a failure ended had spent. Finished runs got past it."),
    h(".card.flush", h("table",
      h("thead", h("tr", ["Type", "Tool", "Why"].map((label) => h("th", label)),
        Object.values(numbers).map((label) => h("th.number", label)), h("th", "Latest"))),
      h("tbody", rows.map((row) => {
        const href = runLink(row.run, row.span);
        return linkedRow(href, [
          h("td", badge(row.tone, row.type)), h("td", text(row.tool)), h("td.wide", text(row.why)),
          Object.keys(numbers).map((key) => h("td.number", row[key])),
          h("td", h(href ? "a" : "span", { href, title: `run ${row.run}` }, row.last)),
        ]);
      })))),
    aside(leftOut),
  ];
}

const VIEWS = new Map([["overview", overviewView], ["runs", runsView], ["failures", failuresView]]);
let shown = {};

function render({ redraw } = {}) {
  let [name, id, spanId] = location.hash.slice(1).split("/");
  if (!redraw && name === "run" && shown.id === id && shown.show) return shown.show(spanId, true);
  const tabOf = (view) => [...document.querySelectorAll("nav a")].find((a) => a.hash === `#${view}`);
  if (name !== "run" && !tabOf(name)) name = "overview";
  const tab = tabOf(name === "run" ? "runs" : name);
  if (name === "extra") shown = { parts: [] };
  else if (!data.runs.length) {
    shown = { parts: [empty(data.scope ? "No run matches." : "No runs yet. Try `spanbrake demo`.")] };
  } else if (name === "run") {
    shown = { id, ...runView(data.runs.find((run) => encodeURIComponent(run.id) === id)?.id, spanId) };
  } else shown = { parts: VIEWS.get(name)() };
  document.querySelectorAll("nav a").forEach((a) => (a.ariaCurrent = a === tab ? "page" : null));
  document.title = `${shown.title ?? tab.textContent} · spanbrake`;
  document.getElementById("extra-view").hidden = name !== "extra";
  document.getElementById("view").replaceChildren(...present(shown.parts));
  drawCharts();
  if (!redraw) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
  shown.ready?.();
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").textContent = dark ? "Light theme" : "Dark theme";
  render({ redraw: true });
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
document.getElementById("theme").addEventListener("click", () =>
  setTheme(document.documentElement.dataset.theme !== "dark"));
addEventListener("hashchange", () => render());
document.getElementById("scope").textContent = data.scope;
document.getElementById("made").textContent = data.made;
setTheme(prefersDark.matches);
