// Metrics as short text. A metric that is not known is null.

const UNKNOWN = "–";
const known = (format) => (value) => (value === null ? UNKNOWN : format(value));
const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const amount = known((value) => {
  if (value >= 9995) return `${digits(value / 1000, 3)}k`;
  return digits(value, value < 10 ? 2 : 3);
});

export const rate = known((value) => `${amount(value)}/s`);

export const percent = known((share) => `${Math.round(share * 100)}%`);

export const duration = known((seconds) => {
  if (seconds >= 0.9995) return `${amount(seconds)} s`;
  return seconds >= 0.0009995 ? `${amount(seconds * 1e3)} ms` : `${Math.round(seconds * 1e6)} µs`;
});

export function bytes(count) {
  const power = Math.min(3, Math.max(0, Math.floor(Math.log10(count) / 3)));
  return `${amount(count / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
