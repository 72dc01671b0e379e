// Relative error against size and against latency, on logarithmic axes.

const CHART = { height: 250, left: 60, right: 24, top: 8, bottom: 24 };
const LEAST_ERROR = 1e-8; // an exact result has no place on a logarithmic axis, so it is drawn here

const errorLabel = (value) => (value < 1e-3 ? value.toExponential(0) : short(value));
const latencyLabel = (value) => (value < 1000 ? `${short(value)} ms` : `${short(value / 1000)} s`);

function sizeLabel(value) {
  const power = Math.max(0, Math.min(3, Math.floor(Math.log10(value) / 3 + 1e-9)));
  return `${short(value / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

function logAxis(values, from, to, spacing) {
  const [least, most] = [smallest(values) / 1.1, largest(values) * 1.1];
  const decades = Math.log10(most / least);
  const all = [];
  for (let power = Math.floor(Math.log10(least)); power <= Math.ceil(Math.log10(most)); power++) {
    for (const digit of decades < 2 ? [1, 2, 5] : [1]) all.push(Number(`${digit}e${power}`));
  }
  const spanning = all.slice(all.findLastIndex((tick) => tick <= least), all.findIndex((tick) => tick >= most) + 1);
  const [low, high] = [Math.log(spanning[0]), Math.log(spanning.at(-1))];
  return {
    ticks: spanning.filter((_, index) => index % Math.ceil(spanning.length / Math.min(9, Math.abs(to - from) / spacing)) === 0),
    place: (value) => from + ((Math.log(value) - low) / (high - low)) * (to - from),
  };
}

const MAX_LABELLED = 16;
const LETTER = { width: 6.5, height: 13 };

// Each label takes the first place beside its point that is free, and is left out if there is none.
function pointLabels(spots, right) {
  const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && Math.abs(a.y - b.y) < LETTER.height;
  const taken = spots.map(({ x, y }) => ({ x: x - 5, y, width: 10 }));
  return spots.map(({ x, y, text, variant }) => {
    const width = text.length * LETTER.width;
    const offsets = [[9, 0], [-9 - width, 0], [-width / 2, -14], [-width / 2, 14]];
    const free = offsets
      .map(([dx, dy]) => ({ x: x + dx, y: y + dy, width }))
      .find((box) => box.x > CHART.left && box.x + width < right && !taken.some((other) => overlap(box, other)));
    if (free) taken.push(free);
    const label = free && svg("text", { x: free.x + width / 2, y: free.y + 4, "text-anchor": "middle" }, text);
    return label && svg("a", { href: addressOf({ variant: nameOf(variant) }), tabindex: -1 }, label);
  });
}

const FINGER_RADIUS = 14;
const MAX_CHOICES = 12;

// The points under the pointer, or else those near it. The nearest comes first.
function spotsAt(spots, x, y, radius) {
  const distance = (spot) => Math.hypot(spot.x - x, spot.y - y);
  const near = spots.filter((spot) => distance(spot) <= FINGER_RADIUS).sort((a, b) => distance(a) - distance(b));
  const under = near.filter((spot) => distance(spot) <= radius + 1);
  return under.length ? under : near;
}

// Where points overlap, the one on top need not be the one that was meant, so the reader chooses.
function choose(found, choices) {
  choices.replaceChildren();
  if (found.length === 1) openInDialog({ variant: nameOf(found[0].variant) });
  if (found.length < 2) return;
  const links = found.slice(0, MAX_CHOICES).map(({ variant }) => variantLink(variant));
  const rest = found.length > MAX_CHOICES && `and ${found.length - MAX_CHOICES} more, which a filter tells apart`;
  fill(choices, {}, [html("b", {}, `${plural(found.length, "variant")} here:`), links, rest]);
  choices.scrollIntoView({ block: "nearest" });
}

function drawScatter(box, shown, figure, label) {
  const points = shown.filter((variant) => variant.error !== null && variant[figure] > 0);
  if (!points.length) {
    box.replaceChildren(html("p", { class: "muted" }, `No variant shown has both an error and a ${figure}.`));
    return;
  }
  const errorOf = (variant) => Math.max(variant.error, LEAST_ERROR);
  const [right, bottom] = [box.clientWidth - CHART.right, CHART.height - CHART.bottom];
  const x = logAxis(points.map((variant) => variant[figure]), CHART.left, right, 56);
  const y = logAxis(points.map(errorOf), bottom, CHART.top, 24);
  const axes = [
    ...x.ticks.flatMap((tick) => [
      svg("line", { x1: x.place(tick), x2: x.place(tick), y1: CHART.top, y2: bottom }),
      svg("text", { x: x.place(tick), y: bottom + 18, "text-anchor": "middle" }, label(tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("line", { x1: CHART.left, x2: right, y1: y.place(tick), y2: y.place(tick) }),
      svg("text", { x: CHART.left - 8, y: y.place(tick) + 4, "text-anchor": "end" }, errorLabel(tick)),
    ]),
  ];
  const spots = points.map((variant) => ({
    variant,
    x: x.place(variant[figure]),
    y: y.place(errorOf(variant)),
    text: `${variant.model}/${variant.target}`,
  }));
  const labels = spots.length <= MAX_LABELLED ? pointLabels(spots, box.clientWidth) : [];
  const radius = points.length > 200 ? 2.5 : 5;
  const dots = spots.map(({ variant, x: cx, y: cy }) =>
    svg(
      "circle",
      { cx, cy, r: radius, class: variant.status, series: PRECISIONS.indexOf(variant.precision) },
      svg("title", {}, `${nameOf(variant)}\nerror ${variant.facts["Relative error"]}, ${label(variant[figure])}`),
    ),
  );
  const present = new Set(points.map((variant) => variant.precision));
  const choices = html("p", { class: "choices", role: "status" });
  const onclick = ({ target, currentTarget, clientX, clientY }) => {
    const { left, top } = currentTarget.getBoundingClientRect();
    if (!target.closest("a")) choose(spotsAt(spots, clientX - left, clientY - top, radius), choices);
  };
  box.replaceChildren(
    legend(
      PRECISIONS.map((name, series) => [name, series]).filter(([name]) => present.has(name)),
      points.some((variant) => variant.status === "rejected") && "○ rejected",
    ),
    svg("svg", { viewBox: `0 0 ${box.clientWidth} ${CHART.height}`, role: "img", onclick }, axes, labels, dots),
    choices,
  );
}

function drawCharts(shown) {
  drawScatter(byId("by-size"), shown, "size", sizeLabel);
  drawScatter(byId("by-latency"), shown, "latency", latencyLabel);
}
