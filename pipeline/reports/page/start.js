// Runs last, when the other scripts have said what they watch.

followAddress();
drawTimeline();

let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return; // a phone's address bar came or went
  drawnWidth = innerWidth;
  fitGrid();
  drawCharts(matchingVariants());
  drawTimeline();
});
