// One run: its waterfall, the chosen step's details, and where money and time went.

const SERIES_FILLS = ["model", "tool", "agent", "recovery", "pause", "other"];
const TIME_FILLS = [["model", "model"], ["tools", "tool"], ["retries", "recovery"], ["waiting", "pause"]];
const icon = (kind) => h("span.icon", { role: "img", "aria-label": kind, title: kind }, kind[0].toUpperCase());

function runView(id, spanId) {
  if (!runIndex.has(id)) return { parts: [empty("This page does not hold that run.")] };
  const run = data.runs[runIndex.get(id)];
  const found = read(`run-${runIndex.get(id)}`);
  const trace = waterfall(run, found);
  const labels = [
    run.started[0], run.environment, run.session && ["session ", text(run.session)],
    run.user && ["user ", text(run.user)], ["run ", h("bdi.mono", run.id)],
  ].filter(Boolean);
  const seriesFill = new Map(found.byTurn.series.map(([label], n) => [label, SERIES_FILLS[n]]));
  const timeFill = (label) => TIME_FILLS.find(([word]) => label.startsWith(word))?.[1] ?? "other";
  const parts = [
    h(".heading",
      h("",
        h(".title", h("h1", text(run.agent)), h("bdi.muted", run.version), badge(run.tone, run.outcome)),
        h(".muted", labels.map((label, n) => [n ? " · " : "", h("bdi", { dir: "ltr" }, label)]))),
      facts([["Cost", run.cost[0]], ["Time", run.time[0]], ["Turns", run.turns[0]],
        ["Tool calls", run.tools[0]], ["Tokens", run.tokens[0]], ["From cache", run.cached]])),
    found.findings.length && h("section.card", { "aria-label": "Findings" },
      findings(found.findings, (finding) => finding.span && runLink(id, finding.span))),
    trace.element,
    aside(found.leftOut),
    found.byCause.length && h(".row.lead",
      card("Cost by turn", costByTurn(found.byTurn, (span) => trace.show(span, true))),
      card("Cost by cause", bars(found.byCause, (label) => seriesFill.get(label) ?? "other"))),
    h(".row",
      found.time.length && card(
        ["Time", found.firstToken && h("small", `first token after ${found.firstToken}, median`)],
        bars(found.time, timeFill)),
      found.byModel.length && card("Cost by model", bars(found.byModel)),
      found.byAgent.length > 1 && card("Cost by agent", bars(found.byAgent, () => "agent"))),
  ];
  return { parts, title: run.agent, show: trace.show, ready: () => trace.show(spanId, Boolean(spanId)) };
}

function costByTurn({ labels, series, cached, spans }, show) {
  const all = series.map(([label, values], n) => ({ label, values, fill: SERIES_FILLS[n] }));
  if (cached.some(Boolean)) {
    all.push({ label: "cache hit ratio", values: cached, fill: "muted", line: true, ratio: true });
  }
  return chart({
    title: "Each turn's cost by cause. The details of a model step give the same figures.",
    labels, series: all, format: money, tall: true, pick: (n) => show(spans[n]),
    tick: (label) => label.replace(/^turn (\d+) of (.*)/, "$2 $1"),
  });
}

/** A tree in the manner of WAI-ARIA: one tab stop, arrows to move and fold. */
function waterfall(run, { steps, ticks, keys }) {
  const details = h("section.details", { tabindex: 0, "aria-label": "Details of the chosen step" });
  const rows = steps.map((step, n) => stepRow(step, steps[n + 1]?.depth > step.depth));
  const parentOf = (n) => steps.findLastIndex((step, at) => at < n && step.depth < steps[n].depth);
  let chosen = 0;

  function choose(n, focus) {
    if (!rows[n]) return;
    for (const [row, on] of [[rows[chosen], false], [rows[n], true]]) {
      row.ariaSelected = on;
      row.tabIndex = on ? 0 : -1;
    }
    chosen = n;
    details.dataset.kind = steps[n].kind;
    details.replaceChildren(...present(stepDetails(steps[n], keys)));
    if (focus) {
      rows[n].focus();
      history.replaceState(null, "", runLink(run.id, steps[n].id));
    }
  }

  function fold(n, open) {
    if (rows[n].ariaExpanded === null) return;
    rows[n].ariaExpanded = open;
    let shutAt = Infinity;
    rows.forEach((row, at) => {
      row.hidden = steps[at].depth > shutAt;
      if (!row.hidden) shutAt = row.ariaExpanded === "false" ? steps[at].depth : Infinity;
    });
  }

  function show(spanId, focus) {
    const worst = ["bad", "warn"].map((tone) =>
      steps.findLastIndex((step) => step.kind !== "agent" && step.marks.some(([is]) => is === tone)));
    const n = [steps.findIndex((step) => step.id === spanId), ...worst, 0].find((at) => at >= 0);
    if (rows[n]?.hidden) for (let up = parentOf(n); up >= 0; up = parentOf(up)) fold(up, true);
    choose(n, focus);
    const view = rows[n]?.closest(".waterfall");
    if (view && !focus) {
      const below = rows[n].getBoundingClientRect().bottom - view.getBoundingClientRect().bottom;
      if (below > 0) view.scrollTop += below + view.clientHeight / 2;
    }
  }

  function onkeydown(event) {
    const open = rows[chosen].ariaExpanded;
    const move = {
      ArrowDown: () => choose(rows.findIndex((row, at) => at > chosen && !row.hidden), true),
      ArrowUp: () => choose(rows.findLastIndex((row, at) => at < chosen && !row.hidden), true),
      Home: () => choose(0, true),
      End: () => choose(rows.findLastIndex((row) => !row.hidden), true),
      ArrowLeft: () => (open === "true" ? fold(chosen, false) : choose(parentOf(chosen), true)),
      ArrowRight: () => (open === "true" ? choose(chosen + 1, true) : fold(chosen, true)),
    }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    move();
  }

  function onclick(event) {
    const n = rows.indexOf(event.target.closest(".step"));
    if (event.target.matches(".fold")) fold(n, rows[n].ariaExpanded === "false");
    choose(n, true);
  }

  const axis = h(".axis", { "aria-hidden": true },
    h("span", "Step"), h("", ticks.map((tick) => h("span", tick))), h("span", "Time"), h("span", "Cost"));
  const tree = h("", { role: "tree", "aria-label": "Steps", onkeydown, onclick }, rows);
  return { element: h(".card.trace", h(".waterfall", axis, tree), details), show };
}

function stepRow(step, hasChildren) {
  const tone = step.kind !== "agent" && step.marks[0]?.[0];
  const place = `left:min(${step.from * 100}%, 100% - 3px);width:${(step.to - step.from) * 100}%`;
  return h(".step",
    {
      role: "treeitem", tabindex: -1, "data-kind": step.kind, "aria-level": step.depth + 1,
      "aria-selected": false, "aria-expanded": hasChildren || undefined,
    },
    h(".name",
      h("span.rails", { style: `--depth:${step.depth}` }), h("span.fold", { "aria-hidden": true }),
      icon(step.kind), h("bdi", { title: step.label }, step.label), h("small.muted", step.turn),
      step.marks.map((mark) => badge(...mark))),
    h(".track", h(tone ? `i.${tone}` : "i", { style: place })),
    h("span.muted", step.time),
    h("span", step.cost));
}

function stepDetails(step, keys) {
  const attributes = [["span id", step.id], ...step.attributes.map(([key, value]) => [keys[key], value])];
  return [
    h("h2", icon(step.kind), text(step.label), h("small", step.turn),
      step.marks.map((mark) => badge(...mark))),
    facts([["Time", step.time], ["Cost", step.cost], ...step.facts]),
    step.causes.length && h("", h("h3", "Paid for"), bars(step.causes)),
    step.content.map(([title, value]) => h("", h("h3", title), content(value))),
    h("details", { open: step.content.length || step.causes.length ? undefined : "" },
      h("summary", `Attributes (${attributes.length})`),
      h("dl.attributes", attributes.map(([key, value]) => [h("dt", key), h("dd", value)]))),
  ];
}

/** Captured content: messages as a conversation, other JSON indented, anything else as it is. */
function content(raw) {
  let value;
  try {
    value = /(^|[:,[])\s*-?\d{16}/.test(raw) ? raw : JSON.parse(raw); // parsing would round so long a number
  } catch {
    value = raw;
  }
  const all = (test) => Array.isArray(value) && value.length && value.every(test);
  if (all((message) => Array.isArray(message?.parts))) {
    return value.map(({ role, parts }) =>
      h(".message", h("span", words(role)), parts.map(part)));
  }
  return all((item) => item?.type === "text" || typeof item === "string") ? value.map(part) : block(value);
}

const words = (value) => (typeof value === "string" ? value : "");
const block = (value) =>
  (typeof value === "string" ? h("pre.prose", value) : h("pre", JSON.stringify(value, null, 2)));

function part(item) {
  if (item?.type === "tool_call") return h("pre", `${words(item.name)}(${JSON.stringify(item.arguments ?? {})})`);
  return block(item?.content ?? item?.response ?? item);
}
