// The view lives in the address, after the `#`, so that it can be sent to someone and Back undoes a step.

const DEFAULT_VIEW = { filter: "", status: "", sort: "status", column: "", model: "", variant: "" };
const watchers = [];
let view = {};

function addressOf(wanted) {
  const chosen = Object.entries(wanted).filter(([name, value]) => value !== DEFAULT_VIEW[name]);
  return `#${new URLSearchParams(chosen)}`.replaceAll("%2F", "/");
}

function partsOf(address) {
  const parts = [...new URLSearchParams(address.slice(1))];
  return Object.fromEntries(parts.filter(([name]) => Object.hasOwn(DEFAULT_VIEW, name)));
}

// `draw` is called whenever one of these parts of the view changes.
const watch = (names, draw) => watchers.push({ names, draw });

function followAddress() {
  const before = view;
  view = { ...DEFAULT_VIEW, ...partsOf(location.hash) };
  for (const { names, draw } of watchers) if (names.some((name) => view[name] !== before[name])) draw();
}

function go(changes, { replace = false } = {}) {
  const address = addressOf({ ...view, ...changes });
  if (address === addressOf(view)) return;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  followAddress();
}

const openInDialog = (parts) => go({ model: "", variant: "", ...parts });
const linkTo = (parts, attributes, ...children) => html("a", { href: addressOf(parts), ...attributes }, ...children);
const variantLink = (variant, text = nameOf(variant)) => linkTo({ variant: nameOf(variant) }, {}, text);

// A link to a variant or a model keeps the filter and the order.
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  openInDialog(partsOf(link.getAttribute("href")));
});
addEventListener("popstate", followAddress);
