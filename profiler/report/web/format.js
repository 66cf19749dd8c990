// Figures with their units.

const count = (value) => value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 10 ? 1 : 0 });
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => `${(share * 100).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`;

function scaled(value, units) {
  const [scale, unit] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
  const number = value / scale;
  return `${Math.abs(number) >= 100 ? count(number) : Number(number.toPrecision(3))} ${unit}`;
}

const duration = (us) => scaled(us, [[1e6, "s"], [1e3, "ms"], [1, "µs"]]);
const bytes = (size) => scaled(size, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const longTime = (total) => (total < 120 ? `${Math.round(total)} s` : scaled(total, [[86400, "days"], [3600, "hours"], [60, "minutes"]]));
const bandwidth = (rate) => `${bytes(rate)}/s`;
const flopRate = (rate) => scaled(rate, [[1e15, "PFLOP/s"], [1e12, "TFLOP/s"], [1e9, "GFLOP/s"], [1e6, "MFLOP/s"]]);
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const signed = (format) => (value) => (value > 0 ? "+" : "") + format(value);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

/** Round values from `low` to `high`, about `wanted` of them. */
function ticks(low, high, wanted) {
  const rough = (high - low) / wanted || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}
