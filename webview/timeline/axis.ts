// The time axis: its window, and where times fall in it.
import { formatDuration } from "../../src/run/duration";
import type { Window } from "../../src/run/timeline/model";

/** Records have whole milliseconds. */
const NARROWEST_SECONDS = 0.02;
const TICK_STEPS = [
  ...[0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30],
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60),
  ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
  ...[1, 2, 7, 14, 28, 112, 364].map((days) => days * 86_400),
];
const PIXELS_PER_TICK = 90;

/** From 0 at the window's left edge to 1 at its right. */
export function shareOf([from, to]: Window, time: number): number {
  return (time - from) / (to - from);
}

export function timeAt([from, to]: Window, share: number): number {
  return from + share * (to - from);
}

export function percent(share: number): string {
  return `${(100 * share).toFixed(3)}%`;
}

/** Moved to lie within the run. Undefined for all of it, which goes on to follow a live run. */
export function clamped([from, to]: Window, duration: number): Window | undefined {
  const width = Math.max(to - from, NARROWEST_SECONDS);
  if (width >= duration) return undefined;
  const start = Math.max(0, Math.min((from + to - width) / 2, duration - width));
  return [start, start + width];
}

/** A factor below 1 zooms in. What is at `share` stays where it is. */
export function zoomed(window: Window, factor: number, share = 0.5): Window {
  const still = timeAt(window, share);
  return window.map((edge) => still + (edge - still) * factor) as Window;
}

export function panned([from, to]: Window, widths: number): Window {
  return [from + widths * (to - from), to + widths * (to - from)];
}

export function ticksOf([from, to]: Window, pixels: number): { time: number; label: string }[] {
  const least = ((to - from) * PIXELS_PER_TICK) / Math.max(pixels, PIXELS_PER_TICK * 2.5);
  const step = TICK_STEPS.find((it) => it >= least) ?? least;
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => {
    const time = (first + index) * step;
    return { time, label: elapsed(time, step) };
  });
}

/** "12.5 s", or "1:02:03.4" where a duration's two units would not tell `precision` apart. */
export function elapsed(time: number, precision: number): string {
  const digits = precision < 0.01 ? 3 : precision < 0.1 ? 2 : precision < 1 ? 1 : 0;
  const rounded = Number(time.toFixed(digits));
  if (rounded < 60) return `${rounded.toFixed(digits)} s`;
  if (precision >= (rounded < 3600 ? 1 : rounded < 86_400 ? 60 : 3600))
    return formatDuration(rounded);
  const minutes = String(Math.floor(rounded / 60) % 60).padStart(2, "0");
  const seconds = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  return `${Math.floor(rounded / 3600)}:${minutes}:${seconds}`;
}
