// The dialog: one variant in full, or one model over the runs.

const dialog = byId("detail");
const variantsByName = new Map(variants.map((variant) => [nameOf(variant), variant]));
const variantsByModel = groupBy(variants, (variant) => variant.model);
const LAYER_COLUMNS = ["Layer", "Op", "Type", "Input range", "Error", "Why it stayed in float"];

const part = (title, ...content) => html("div", { class: "part" }, html("h3", {}, title), ...content);
const quote = (kind, text) => text && html("pre", { class: `concern ${kind}` }, text);
const closeDialog = () => openInDialog({});

function figures(variant) {
  const entries = Object.entries(variant.facts).map(([name, text]) => {
    const [limit, isMissed] = variant.limits[name] ?? [];
    const note = limit && html("small", {}, isMissed ? `missed: ${limit}` : limit);
    return html("div", { class: isMissed ? "missed" : "" }, html("dt", {}, name), html("dd", {}, text, note));
  });
  return html("dl", {}, entries);
}

function advice(variant) {
  // One that failed in this run is not marked, and has a reason if its last release stays the one to deploy.
  const isChosen = (each) => each.target === variant.target && (each.recommended || each.reason);
  const chosen = variantsByModel.get(variant.model).find(isChosen);
  if (!chosen) return null;
  if (chosen === variant && !variant.recommended) return html("p", { class: "muted" }, variant.reason);
  const reason = chosen.reason && `: ${chosen.reason}`;
  if (chosen === variant) return html("p", {}, html("b", { class: "recommended" }, RECOMMENDED), reason);
  return html("p", { class: "muted" }, "Recommended instead is ", variantLink(chosen, chosen.precision), reason);
}

function worstLayers({ layers, layerCount }) {
  if (!layers.length) return null;
  return part(["Worst layers ", html("span", { class: "muted" }, `of ${layerCount}`)], table(LAYER_COLUMNS, layers, "layers"));
}

function continuations({ continuations: rows, precision }) {
  return rows.length && part("Greedy continuations", table(["Prompt", "PyTorch", precision], rows, "prose"));
}

// A stage that several variants share has no target or no precision.
function otherLogs(variant) {
  const isItsOwn = ([model, target, precision, log]) =>
    model === variant.model && [null, variant.target].includes(target) && [null, variant.precision].includes(precision) &&
    log !== variant.log;
  const paths = logs.filter(isItsOwn).map(([, , , log]) => fullPath("log", `${RUN_FOLDER}/${log}`));
  return paths.length && html("details", {}, html("summary", {}, `Logs of its stages (${paths.length})`), paths);
}

const variantDetail = (variant) => [
  quote("deployed", variant.deployed),
  quote(variant.status, variant.cause),
  ...variant.warnings.map((text) => quote("warning", text)),
  advice(variant),
  figures(variant),
  variant.release && part("Release", fullPath("release", variant.release, `${variant.release}/manifest.json`)),
  variant.log && part("Log", logWithTail(variant.log)),
  continuations(variant),
  worstLayers(variant),
  part(["History ", linkTo({ model: variant.model }, {}, "of the whole model")], historyTable(variant)),
  otherLogs(variant),
];

const modelDetail = (siblings, width) => [
  historyChart(siblings, width),
  ...siblings.map((variant) => part(variantLink(variant, columnOf(variant)), historyTable(variant))),
];

function drawDialog() {
  const name = view.variant || view.model;
  document.title = name ? `${name} · ${PAGE_TITLE}` : PAGE_TITLE;
  if (!name) return dialog.close();
  const [variant, siblings] = view.variant ? [variantsByName.get(name)] : [null, variantsByModel.get(name)];
  const close = html("button", { onclick: closeDialog }, "Close");
  const heading = html("h2", {}, html("span", {}, name), variant && statusLabel(variant.status), close);
  const body = html("div", {}, heading);
  dialog.replaceChildren(body);
  dialog.showModal();
  close.focus();
  if (variant) fill(body, {}, variantDetail(variant));
  else if (siblings) fill(body, {}, modelDetail(siblings, heading.clientWidth));
  else fill(body, {}, [html("p", { class: "muted" }, "It is not in this run.")]);
  showEndsOfTails(body);
}

watch(["variant", "model"], drawDialog);
dialog.onclose = () => dialog.open || closeDialog(); // after Escape
dialog.onpointerdown = ({ target }) => {
  dialog.onclick = target === dialog ? closeDialog : null; // a click on its backdrop, and no selection that ends there
};
