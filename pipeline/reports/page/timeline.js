// Each stage that ran, as a bar on its node. Stages that overlap on one node go in lanes.

const TIMELINE = { left: 130, right: 24, axis: 22, gap: 10 };
const TICK_SECONDS = [0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];

function clockLabel(seconds) {
  const parts = { h: Math.floor(seconds / 3600), m: Math.floor((seconds % 3600) / 60), s: seconds % 60 };
  return Object.entries(parts).filter(([, count]) => count).map(([unit, count]) => short(count) + unit).join(" ") || "0";
}

function inLanes(bars) {
  const lanes = [];
  for (const bar of [...bars].sort((a, b) => a.start - b.start)) {
    const free = lanes.find((lane) => lane.at(-1).start + lane.at(-1).seconds <= bar.start + 0.01);
    if (free) free.push(bar);
    else lanes.push([bar]);
  }
  return lanes;
}

// The costliest stages get a colour each, and the rest share the last one.
function stageColours() {
  const cost = (bars) => bars.reduce((sum, bar) => sum + bar.seconds, 0);
  const ranked = [...groupBy(stages, (bar) => bar.stage)].sort(([, a], [, b]) => cost(b) - cost(a));
  return new Map(ranked.map(([name], index) => [name, Math.min(index, SERIES_COUNT - 1)]));
}

function drawTimeline() {
  const box = byId("timeline");
  if (!stages.length) {
    box.replaceChildren(html("p", { class: "muted" }, "No stage had to run."));
    return;
  }
  const first = Math.min(0, smallest(stages.map((bar) => bar.start))); // a node's clock may be behind
  const last = Math.max(0.1, largest(stages.map((bar) => bar.start + bar.seconds)));
  const scale = (box.clientWidth - TIMELINE.left - TIMELINE.right) / (last - first);
  const place = (seconds) => TIMELINE.left + (seconds - first) * scale;
  const colours = stageColours();
  const nodes = [...groupBy(stages, (bar) => bar.node)].sort(([a], [b]) => byName(a, b));
  const lanesByNode = nodes.map(([node, bars]) => [node, inLanes(bars)]);
  const pitch = Math.max(4, Math.min(20, 400 / lanesByNode.flatMap(([, lanes]) => lanes).length));

  const marks = [];
  let top = TIMELINE.axis;
  for (const [node, lanes] of lanesByNode) {
    const name = node.length > 18 ? `…${node.slice(-17)}` : node;
    marks.push(svg("text", { x: 0, y: top + 13 }, name, svg("title", {}, node)));
    lanes.forEach((lane, index) => {
      for (const bar of lane) {
        const shape = { x: place(bar.start), y: top + index * pitch, width: Math.max(1, bar.seconds * scale - 0.5) };
        const look = { height: pitch * 0.85, series: colours.get(bar.stage), class: bar.failed ? "failed" : "" };
        const title = `${bar.stage} ${bar.subject}\n${bar.failed ? "failed after " : ""}${clockLabel(bar.seconds)}`;
        marks.push(svg("rect", { ...shape, ...look }, svg("title", {}, title)));
      }
    });
    top += Math.max(16, lanes.length * pitch) + TIMELINE.gap;
  }

  const step = TICK_SECONDS.find((seconds) => seconds * scale >= 80) ?? last;
  const axis = Array.from({ length: Math.floor(last / step) + 1 }, (_, index) => index * step).flatMap((tick) => [
    svg("line", { x1: place(tick), x2: place(tick), y1: TIMELINE.axis - 4, y2: top }),
    svg("text", { x: place(tick), y: 12, "text-anchor": "middle" }, clockLabel(tick)),
  ]);
  const keys = [...colours].slice(0, SERIES_COUNT);
  if (colours.size > SERIES_COUNT) keys[SERIES_COUNT - 1] = ["others", SERIES_COUNT - 1];
  box.replaceChildren(
    legend(keys, stages.some((bar) => bar.failed) && "Red: failed"),
    svg("svg", { viewBox: `0 0 ${box.clientWidth} ${top}`, role: "img" }, axis, marks),
  );
}
