// A model over the runs. A spell is a stretch of runs in which a variant stayed the same.

const HISTORY = { height: 150, left: 60, right: 16, top: 10, bottom: 24 };

const spellsOf = (variant) =>
  variant.history.map(([positions, status, recommended, cells, metric, score, error]) => (
    { positions, status, recommended, cells, metric, score, error }
  ));

function runTime(position) {
  const parts = runs[position].match(/^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)/);
  return parts ? `${parts[1]}-${parts[2]}-${parts[3]} ${parts[4]}:${parts[5]}` : runs[position];
}

function since(variant, { positions: [first, ...rest] }) {
  const page = `runs/${runs[first]}/report.html`;
  const time = first === runs.length - 1 ? "This run" : fileLink(page, runTime(first), addressOf({ variant: nameOf(variant) }));
  return html("span", { title: runs[first] }, time, rest.length && html("small", {}, `${rest.length + 1} runs`));
}

function historyTable(variant) {
  const spells = spellsOf(variant).reverse();
  const isFilled = (_, column) => spells.some((spell) => spell.cells[column] !== "-");
  const rows = spells.map((spell) => [
    since(variant, spell),
    html("span", {}, statusLabel(spell.status), spell.recommended && html("small", {}, RECOMMENDED)),
    ...spell.cells.filter(isFilled),
  ]);
  return table(["Since (UTC)", "Status", ...historyColumns.filter(isFilled)], rows, "history");
}

// Of the score where the model has one, and else of the error. Scores by another metric are left out.
function historyChart(siblings, width) {
  const metric = siblings.flatMap(spellsOf).findLast((spell) => spell.score !== null)?.metric;
  const valueOf = (spell) => (metric ? (spell.metric === metric ? spell.score : null) : spell.error);
  const pointsOf = (variant) =>
    spellsOf(variant)
      .filter((spell) => valueOf(spell) !== null)
      .flatMap((spell) => spell.positions.map((position) => ({ position, value: valueOf(spell), status: spell.status })));
  const lines = siblings.map((variant) => ({ variant, points: pointsOf(variant) })).filter(({ points }) => points.length);
  if (!lines.some(({ points }) => points.length > 1)) return null;

  const values = lines.flatMap(({ points }) => points.map((point) => point.value));
  const [low, high] = [smallest(values), largest(values)];
  const [right, bottom] = [width - HISTORY.right, HISTORY.height - HISTORY.bottom];
  const x = (position) => HISTORY.left + (position / (runs.length - 1)) * (right - HISTORY.left);
  const y = (value) => bottom - (high > low ? (value - low) / (high - low) : 0.5) * (bottom - HISTORY.top);
  const axes = [
    ...[...new Set([low, high])].flatMap((tick) => [
      svg("line", { x1: HISTORY.left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: HISTORY.left - 8, y: y(tick) + 4, "text-anchor": "end" }, metric || !tick ? short(tick, 4) : errorLabel(tick)),
    ]),
    svg("text", { x: HISTORY.left, y: bottom + 20 }, runTime(0)),
    svg("text", { x: right, y: bottom + 20, "text-anchor": "end" }, "This run"),
  ];
  const seriesOf = (index) => index % SERIES_COUNT;
  const marks = lines.flatMap(({ variant, points }, index) => [
    svg("polyline", { series: seriesOf(index), points: points.map((at) => `${x(at.position)},${y(at.value)}`).join(" ") }),
    ...points.map(({ position, value, status }) =>
      svg(
        "circle",
        { series: seriesOf(index), class: status, cx: x(position), cy: y(value), r: 3.5 },
        svg("title", {}, `${columnOf(variant)}, ${runTime(position)}: ${short(value, 4)}`),
      ),
    ),
  ]);
  const title = `${metric ?? "Error"} over ${runs.length} runs`;
  return html(
    "div",
    { class: "chart" },
    html("h3", {}, title),
    legend(lines.map(({ variant }, index) => [columnOf(variant), seriesOf(index)])),
    svg("svg", { viewBox: `0 0 ${width} ${HISTORY.height}`, role: "img", "aria-label": title }, axes, marks),
  );
}
