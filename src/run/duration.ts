const UNITS = [
  { name: "d", seconds: 86_400 },
  { name: "h", seconds: 3600 },
  { name: "min", seconds: 60 },
  { name: "s", seconds: 1 },
];

/** "80 ms", "6.1 s", "4 min 5 s", "2 d 3 h". */
export function formatDuration(seconds: number): string {
  if (seconds > 0 && seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))} s`;
  const index = UNITS.findIndex((unit) => Math.round(seconds) >= unit.seconds);
  const [large, small] = UNITS.slice(index) as [(typeof UNITS)[0], (typeof UNITS)[0]];
  const rounded = Math.round(seconds / small.seconds) * small.seconds;
  const rest = (rounded % large.seconds) / small.seconds;
  const whole = `${Math.floor(rounded / large.seconds)} ${large.name}`;
  return rest > 0 ? `${whole} ${rest} ${small.name}` : whole;
}
