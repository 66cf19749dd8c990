// Which rows of the timeline are shown, and how tall. A row takes only the height that it needs in the current view.

const WIDEST_GUTTER = 190;
const RULER = 24;
const SCROLL_BAR = 12;
const ROW_HEIGHT = 18;
const THIN_ROW_HEIGHT = 4;
const LEAST_LABELLED_WIDTH = 34;

const foldKey = (lane, track) => `${lane.rank.rank}:${track.row}`;

/** `view.flipped` has the tracks that the user has folded or unfolded. One with a match or the selection is always open. */
function isFolded(lane, track, view) {
  const isInside = (row) => row > track.row && row < track.row + track.rows;
  const holdsSelection = view.selected?.lane === lane && isInside(lane.events.row[view.selected.index]);
  return track.folded !== view.flipped.has(foldKey(lane, track)) && !holdsSelection && ![...lane.matchingRows].some(isInside);
}

/** One entry for each line of the canvas, with its top and height: a rank's heading, or a row of one of its tracks. */
function layOutLines(lanes, view, width) {
  const gutter = Math.min(WIDEST_GUTTER, Math.round(width / 4));
  const pixel = (view.to - view.from) / Math.max(width - gutter - SCROLL_BAR, 1);
  const lines = [];
  let top = 0;
  const add = (line, height) => (lines.push({ ...line, top, height }), (top += height));
  for (const lane of lanes) {
    add({ lane, heading: lane.title }, ROW_HEIGHT);
    for (const track of lane.events.tracks) {
      const folded = isFolded(lane, track, view);
      const label = `${track.rows > 1 ? (folded ? "▸ " : "▾ ") : ""}${track.label}`;
      add({ lane, track, row: track.row, label }, ROW_HEIGHT);
      for (let row = track.row + 1; row < track.row + (folded ? 1 : track.rows); row++) {
        const longest = longestInView(lane, row, view, pixel);
        if (longest) add({ lane, track, row }, longest.length / pixel > LEAST_LABELLED_WIDTH ? ROW_HEIGHT : THIN_ROW_HEIGHT);
      }
    }
  }
  return { lines, height: top, pixel, gutter };
}
