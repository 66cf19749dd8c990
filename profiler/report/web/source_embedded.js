// The data source of the single file: gzipped JSON, in base64, inside the page.

function embeddedBytes(key) {
  const text = atob(document.getElementById(key).textContent);
  const data = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) data[index] = text.charCodeAt(index);
  return data;
}

const isEmbedded = (key) => document.getElementById(key) !== null;
const embeddedJson = (key) => new Response(new Blob([embeddedBytes(key)]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

/** A Chrome trace of the events that the file draws, for when the trace itself was too large to include. */
function rebuildTrace(data) {
  const events = unpackEvents(data, 0);
  const traceEvents = events.tracks.flatMap((track, tid) => [
    { ph: "M", name: "thread_name", pid: 1, tid: tid + 1, args: { name: track.label } },
    ...events.row.flatMap((row, index) =>
      row >= track.row && row < track.row + track.rows
        ? { ph: "X", name: events.names[events.name[index]], pid: 1, tid: tid + 1, ts: events.start[index], dur: events.duration[index] / 1e3 }
        : [],
    ),
  ]);
  return JSON.stringify({ traceEvents });
}

const embedded = await embeddedJson("summary");
const keyOf = (capture, rank) => `${embedded.captures.indexOf(capture)}/${rank}`;

startApp({
  isLive: false,
  isDark: () => matchMedia("(prefers-color-scheme: dark)").matches,
  entries: () => embedded.captures,
  capture: (id) => embedded.captures.find((capture) => capture.id === id),
  comparison: async (...pair) => (await embeddedJson("comparisons"))[pair.map((capture) => embedded.captures.indexOf(capture)).join("/")],
  runs: () => embedded.runs,
  details: (capture, rank) => embedded.details[keyOf(capture, rank)],
  timeline: (capture, rank) => isEmbedded(`timeline/${keyOf(capture, rank)}`) && embeddedJson(`timeline/${keyOf(capture, rank)}`),
  downloadLabel: (capture, { rank }) => `Download ${isEmbedded(`trace/${keyOf(capture, rank)}`) ? "the trace" : "these events"} for Perfetto`,
  async download(capture, { rank, trace }) {
    const key = keyOf(capture, rank);
    if (isEmbedded(`trace/${key}`)) saveFile(trace.split("/").at(-1), embeddedBytes(`trace/${key}`));
    else saveFile(`rank${rank}.drawn.json`, rebuildTrace(await embeddedJson(`timeline/${key}`)));
  },
});
