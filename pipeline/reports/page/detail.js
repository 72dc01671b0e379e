// One variant in full. Any element with `data-variant` opens it.

const dialog = byId("detail");
const variantsByName = new Map(variants.map((variant) => [nameOf(variant), variant]));
const LAYER_COLUMNS = ["Layer", "Op", "Type", "Input range", "Error", "Why it stayed in float"];

function worstLayers(variant) {
  if (!variant.layers.length) {
    return [html("p", { class: "muted" }, "No error was measured for single layers of this variant.")];
  }
  const row = (tag, cells) =>
    html("tr", {}, cells.map((text, i) => html(tag, { class: i === 3 || i === 4 ? "number" : "wrap" }, text)));
  return [
    html("h3", {}, "Worst layers ", html("span", { class: "muted" }, `of ${variant.layerCount}`)),
    html("table", { class: "list" }, row("th", LAYER_COLUMNS), variant.layers.map((layer) => row("td", layer))),
  ];
}

function continuations(variant) {
  if (!variant.continuations.length) return [];
  const row = (tag, cells) => html("tr", {}, cells.map((text) => html(tag, { class: "prose" }, text)));
  const heading = row("th", ["Prompt", "PyTorch", variant.precision]);
  return [
    html("h3", {}, "Greedy continuations"),
    html("table", { class: "list" }, heading, variant.continuations.map((texts) => row("td", texts))),
  ];
}

function showDetail(variant) {
  const status = html("span", { class: `status ${variant.status}` }, variant.status);
  const close = html("button", { onclick: () => dialog.close() }, "Close");
  const facts = Object.entries(variant.facts).map(([name, text]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, text)),
  );
  const quote = (kind, text) => html("pre", { class: `concern ${kind}` }, text);
  dialog.replaceChildren(
    html(
      "div",
      {},
      html("h2", {}, nameOf(variant), status, close),
      variant.cause && quote(variant.status, variant.cause),
      variant.warnings.map((text) => quote("warning", text)),
      html("dl", {}, facts),
      continuations(variant),
      worstLayers(variant),
    ),
  );
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  const variant = variantsByName.get(target.closest("[data-variant]")?.dataset.variant);
  if (variant) showDetail(variant);
  else if (target === dialog) dialog.close(); // its backdrop
});
