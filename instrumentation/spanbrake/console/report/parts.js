// Building blocks. Strings become text nodes here and nowhere become markup.

const read = (id) => JSON.parse(document.getElementById(id).textContent);
const data = read("data");
const runIndex = new Map(data.runs.map((run, index) => [run.id, index]));

/** An element from "tag.class.class", optional attributes and listeners, and children. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) {
      if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
      else if (value !== undefined) element.setAttribute(key, value);
    }
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);
// <bdi> keeps right-to-left text from reordering its neighbours.
const text = (value) => h("bdi", value);
const badge = (tone, label) => h(`bdi.badge.${tone}`, { title: label }, label);
const card = (title, ...body) => h("section.card", h("h2", title), body);
const empty = (message) => h(".card.empty", sentence(message));
const sentence = (words) => words.split("`").map((part, n) => (n % 2 ? h("code", part) : part));
const aside = (words) => words && h("p.muted", sentence(words));

function runLink(id, span) {
  if (!runIndex.has(id)) return undefined;
  return `#run/${encodeURIComponent(id)}${span ? `/${span}` : ""}`;
}

function facts(pairs) {
  return h("dl.facts", pairs.map(([label, value]) => value && h("", h("dt", label), h("dd", value))));
}

function bars(rows, fill = () => "model") {
  return h(".bars", rows.map(([label, amount, share, width]) =>
    h("", text(label), h("span", amount), h("span.muted", share),
      h(".meter", h("i", { style: `width:${width * 100}%;--fill:var(--${fill(label)})` })))));
}

function findings(list, link) {
  return h("ul.findings", list.map((finding) => {
    const href = link(finding);
    return h("li", badge(finding.tone, finding.title),
      h("", h(href ? "a" : "span", { href }, finding.text), " ", h("bdi.muted", finding.note)));
  }));
}

/** A table row that follows its first link wherever it is clicked. */
function linkedRow(href, cells) {
  const follow = (event) => href && !event.target.closest("a") && (location.hash = href);
  return h(href ? "tr.link" : "tr", { onclick: follow }, cells);
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const money = (value) => data.symbol + value.toLocaleString("en", value < 0.1 && value > 0
  ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const share = (value) => value.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });
const count = (value) => (Number.isInteger(value) ? value.toLocaleString("en") : "");

let charts = [];
let undrawn = [];

/** A chart of stacked bars and lines. A series marked `ratio` has its own axis on the right. */
function chart({ title, labels, series, format, tall, pick, tick }) {
  const canvas = h("canvas", { role: "img", "aria-label": title });
  const datasets = series.map(({ label, values, fill, line, ratio }) => ({
    label, data: values, type: line ? "line" : "bar", yAxisID: ratio ? "ratio" : "y",
    stack: line ? label : "bars", order: line ? 0 : 1,
    backgroundColor: colour(fill), borderColor: colour(fill), borderWidth: ratio ? 1 : line ? 2 : 0,
    pointRadius: labels.length > 40 ? 1 : 2.5,
    maxBarThickness: 44, spanGaps: true, clip: 6,
  }));
  const axis = { beginAtZero: true, border: { display: false } };
  const tooltip = (item) =>
    ` ${item.dataset.label}: ${(item.dataset.yAxisID === "ratio" ? share : format)(item.raw)}`;
  const options = {
    animation: false, maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    onClick: (_, items) => pick && items.length && pick(items[0].index),
    scales: {
      x: {
        stacked: true, grid: { display: false },
        ticks: { maxRotation: 0, autoSkipPadding: 18, callback: (n) => (tick ?? String)(labels[n]) },
      },
      y: { ...axis, stacked: true, ticks: { maxTicksLimit: 5, callback: format } },
      ratio: {
        ...axis, display: "auto", position: "right", max: 1, grid: { display: false },
        ticks: { maxTicksLimit: 3, callback: share },
      },
    },
    plugins: {
      legend: { display: series.length > 1, position: "bottom", labels: { boxWidth: 9, boxHeight: 9 } },
      tooltip: { filter: (item) => item.raw != null, callbacks: { label: tooltip } },
    },
  };
  undrawn.push(() => new Chart(canvas, { data: { labels, datasets }, options }));
  return h(tall ? ".chart.tall" : ".chart", canvas);
}

/** Draw the charts of a view once it is in the page and has a size. */
function drawCharts() {
  charts.forEach((old) => old.destroy());
  Chart.defaults.color = colour("muted");
  Chart.defaults.borderColor = colour("line");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  charts = undrawn.splice(0).map((draw) => draw());
}
