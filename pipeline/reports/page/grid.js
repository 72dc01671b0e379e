// Models by target and precision. Only a page of rows is in the document, so filtering 1,000 models is instant.

const PAGE_ROWS = 100;
const LEAST_WIDTH = { name: 170, cell: 158 };
const SEVERITY = ["validated", "built", "unschedulable", "rejected", "failed"];
const columnWords = new Set([...PRECISIONS, ...variants.map((each) => each.target.toLowerCase())]);
const grid = byId("grid");
let rowLimit = PAGE_ROWS;

// A word that is a target or a precision means just that, and not a model with it in its name.
function hasWord(variant, word) {
  const name = nameOf(variant).toLowerCase();
  return columnWords.has(word) ? name.split("/").includes(word) : name.includes(word);
}

function matchingVariants() {
  const [, names, phrase] = view.filter.toLowerCase().match(/^(.*?)(?:\berror:\s*(.*?)\s*)?$/s);
  const words = names.split(/\s+/);
  return variants.filter(
    (each) =>
      (view.status === "recommended" ? each.recommended : ["", each.status].includes(view.status)) &&
      words.every((word) => hasWord(each, word)) &&
      (phrase === undefined || (each.cause && each.cause.toLowerCase().includes(phrase))),
  );
}

function sortedModels(shown, column) {
  const order = byId("sort").value;
  // A built variant is no problem, so it ties with a validated one.
  const rank = (each) => (order === "status" ? Math.max(1, SEVERITY.indexOf(each.status)) : (each[order] ?? -Infinity));
  const models = [...groupBy(shown, (each) => each.model)].map(([name, row]) => {
    const counted = row.filter((each) => !column || columnOf(each) === column);
    return { name, row, rank: largest(counted.map(rank)) };
  });
  return models.sort((a, b) => b.rank - a.rank || byName(a.name, b.name));
}

function cell(variant) {
  if (!variant) return html("td", {});
  const { "Relative error": error, Size: size, Latency: latency, "Speedup over fp32": speedup } = variant.facts;
  const { "Mean KL divergence": kl, "Tokens a second": rate, Metric: metric, Score: score } = variant.facts;
  const reference = variant.facts["Reference score"]; // all that a refused checkpoint has
  const speed = rate ? `${rate} tokens/s` : latency;
  const figures = [error && `error ${error}`, kl && `KL ${kl}`, size, speed, speedup].filter(Boolean);
  if (!figures.length) figures.push(variant.stage ? `stopped in ${variant.stage}` : "not published");
  const link = linkTo(
    { variant: nameOf(variant) },
    { class: `cell ${variant.status}` },
    html("b", { class: "column" }, columnOf(variant)),
    statusLabel(variant.status),
    variant.recommended && html("small", { class: "recommended" }, RECOMMENDED),
    metric && html("small", { class: "score" }, `${metric} ${score ?? `${reference ?? "-"} unconverted`}`),
    html("small", {}, figures.map((text) => text.replaceAll(" ", "\u00a0")).join("\u00a0· ")),
  );
  return html("td", {}, link);
}

function columnHeading(column) {
  const onclick = () => {
    const sort = ["name", "status"].includes(view.sort) ? "error" : view.sort;
    go(view.column === column ? { column: "" } : { column, sort });
    [...grid.tHead.querySelectorAll("button")].find((button) => button.textContent === column).focus();
  };
  const sorted = column === view.column ? { "aria-sort": "descending" } : {};
  return html("th", { scope: "col", ...sorted }, html("button", { onclick, title: "Sort by this column" }, column));
}

// Where the columns do not fit side by side, each model's cells wrap, and name their column.
function fitGrid() {
  const columns = grid.tHead.rows[0].cells.length - 1;
  grid.classList.toggle("wrapped", LEAST_WIDTH.name + columns * LEAST_WIDTH.cell > grid.parentElement.clientWidth);
}

function drawGrid(shown) {
  const columns = [...new Set(shown.map(columnOf))].sort(byName);
  const models = sortedModels(shown, columns.includes(view.column) && view.column);
  const rows = models.slice(0, rowLimit).map(({ name, row }) => {
    const cells = new Map(row.map((each) => [columnOf(each), each]));
    const heading = html("th", { scope: "row" }, linkTo({ model: name }, { title: "Its history" }, name));
    return html("tr", {}, heading, columns.map((column) => cell(cells.get(column))));
  });
  grid.tHead.replaceChildren(html("tr", {}, html("th", {}, "Model"), columns.map(columnHeading)));
  grid.tBodies[0].replaceChildren(...rows);
  byId("more").hidden = rows.length === models.length;
  byId("clear").hidden = !view.filter && !view.status;
  const count = `${plural(models.length, "model")}, ${plural(shown.length, "variant")}`;
  byId("shown").textContent = rows.length < models.length ? `The first ${rows.length} of ${count}` : count;
  fitGrid();
}

watch(["filter", "status", "sort", "column"], () => {
  for (const name of ["filter", "status", "sort"]) if (byId(name).value !== view[name]) byId(name).value = view[name];
  const shown = matchingVariants();
  rowLimit = PAGE_ROWS;
  drawGrid(shown);
  drawCharts(shown);
});

let isTyping = false; // a word is one step for Back, and not one for each letter
byId("filter").oninput = ({ target }) => {
  go({ filter: target.value }, { replace: isTyping });
  isTyping = true;
};
byId("filter").onblur = () => (isTyping = false);
addEventListener("popstate", () => (isTyping = false));
byId("status").oninput = ({ target }) => go({ status: target.value });
byId("sort").oninput = ({ target }) => go({ sort: target.value, column: "" });
byId("clear").onclick = () => go({ filter: "", status: "" });
byId("more").onclick = () => {
  rowLimit *= 4;
  drawGrid(matchingVariants());
};
for (const tile of document.querySelectorAll("[data-status]")) {
  tile.onclick = () => {
    go({ status: tile.dataset.status, filter: "" });
    byId("models").scrollIntoView();
  };
}
