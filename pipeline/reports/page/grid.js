// Models by target and precision. Only a page of rows is in the document, so filtering 1,000 models is instant.

const PAGE_ROWS = 100;
const SEVERITY = ["validated", "built", "unschedulable", "rejected", "failed"];
const columnOf = (variant) => `${variant.target} ${variant.precision}`;
const searchText = new Map(variants.map((each) => [each, `${nameOf(each)} ${each.cause ?? ""}`.toLowerCase()]));
let rowLimit = PAGE_ROWS;
let sortColumn = null; // the order looks at this column alone; without one, at each model's worst cell

function matchingVariants() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const status = byId("status").value;
  return variants.filter(
    (each) => (!status || each.status === status) && words.every((word) => searchText.get(each).includes(word)),
  );
}

function sortedModels(shown) {
  const order = byId("sort").value;
  // A built variant is no problem, so it ties with a validated one.
  const rank = (each) => (order === "status" ? Math.max(1, SEVERITY.indexOf(each.status)) : (each[order] ?? -1));
  const models = [...groupBy(shown, (each) => each.model)].map(([name, row]) => {
    const counted = row.filter((each) => !sortColumn || columnOf(each) === sortColumn);
    return { name, row, rank: order === "name" ? 0 : largest([-1, ...counted.map(rank)]) };
  });
  return models.sort((a, b) => b.rank - a.rank || byName(a.name, b.name));
}

function cell(variant) {
  if (!variant) return html("td", {});
  const { "Relative error": error, Size: size, Latency: latency, "Speedup over fp32": speedup } = variant.facts;
  const { "Mean KL divergence": kl, "Tokens a second": rate } = variant.facts;
  const speed = rate ? `${rate} tokens/s` : latency;
  const figures = [error && `error ${error}`, kl && `KL ${kl}`, size, speed, speedup].filter(Boolean);
  const summary = figures.join(" · ") || (variant.stage ? `in ${variant.stage}` : "not published");
  const attributes = { class: `cell ${variant.status}`, "data-variant": nameOf(variant) };
  const status = html("span", { class: "status" }, variant.status);
  return html("td", {}, html("button", attributes, status, html("small", {}, summary)));
}

function columnHeading(column) {
  const onclick = () => {
    sortColumn = sortColumn === column ? null : column;
    if (["name", "status"].includes(byId("sort").value)) byId("sort").value = "error";
    refresh();
  };
  const sorted = column === sortColumn ? { "aria-sort": "descending" } : {};
  return html("th", { scope: "col", ...sorted }, html("button", { onclick, title: "Sort by this column" }, column));
}

function drawGrid(shown) {
  const columns = [...new Set(shown.map(columnOf))].sort(byName);
  if (!columns.includes(sortColumn)) sortColumn = null;
  const models = sortedModels(shown);
  const rows = models.slice(0, rowLimit).map(({ name, row }) => {
    const cells = new Map(row.map((each) => [columnOf(each), each]));
    return html("tr", {}, html("th", { scope: "row" }, name), columns.map((column) => cell(cells.get(column))));
  });
  byId("grid").tHead.replaceChildren(html("tr", {}, html("th", {}, "Model"), columns.map(columnHeading)));
  byId("grid").tBodies[0].replaceChildren(...rows);
  byId("more").hidden = rows.length === models.length;
  const count = `${models.length.toLocaleString("en")} model${models.length === 1 ? "" : "s"}`;
  byId("shown").textContent = rows.length < models.length ? `The first ${rows.length} of ${count}` : count;
}

function refresh() {
  const shown = matchingVariants();
  rowLimit = PAGE_ROWS;
  drawGrid(shown);
  drawCharts(shown);
}

for (const id of ["filter", "status", "sort"]) byId(id).addEventListener("input", refresh);
byId("more").onclick = () => {
  rowLimit *= 4;
  drawGrid(matchingVariants());
};
for (const tile of document.querySelectorAll("[data-status]")) {
  tile.onclick = () => {
    byId("status").value = tile.dataset.status;
    refresh();
    byId("models").scrollIntoView();
  };
}
addEventListener("resize", () => drawCharts(matchingVariants()));
refresh();
