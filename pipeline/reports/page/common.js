// The page's scripts are joined into one module. Data reaches the page only as text nodes and attributes.

const byId = (id) => document.getElementById(id);
const { output, runs, historyColumns, variants, stages, logs, tails } = JSON.parse(byId("data").textContent);
const nameOf = (variant) => `${variant.model}/${variant.target}/${variant.precision}`;
const columnOf = (variant) => `${variant.target} ${variant.precision}`;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const PRECISIONS = ["fp16", "int8", "fp32", "bf16", "fp8", "int4"];
const SERIES_COUNT = 9;
const PAGE_TITLE = document.title;
const RECOMMENDED = "★ recommended";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "series") node.style.setProperty("--series", `var(--series-${value})`);
    else if (name === "onclick") node.onclick = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const smallest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);

const short = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const statusLabel = (status) => html("span", { class: `status ${status}` }, status);

// On a narrow screen each row becomes a block, in which a cell shows its `data-label`.
function table(headings, rows, kind) {
  const cells = (row) => row.map((content, column) => html("td", { "data-label": headings[column] }, content));
  return html(
    "table",
    { class: `list stacks ${kind}` },
    html("thead", {}, html("tr", {}, headings.map((text) => html("th", {}, text)))),
    html("tbody", {}, rows.map((row) => html("tr", {}, cells(row)))),
  );
}

function legend(entries, ...notes) {
  const keys = entries.map(([name, series]) => html("span", {}, html("i", { series }), name));
  return html("div", { class: "legend" }, keys, notes.map((note) => note && html("span", {}, note)));
}
