import type { Lane, Mark, MarkKind, SpanKind, Target, Window } from "../../src/run/timeline/model";
import { percent, shareOf } from "./axis";

export interface Opener {
  canOpen(target: Target): boolean;
  open(target: Target): void;
}

/** Each has a pattern or a shape of its own, so that colour is never the only signal. */
const SPANS: Record<SpanKind, string> = {
  training: "training",
  startUp: "start-up",
  redone: "steps lost and redone",
  nonFinite: "NaN or Inf",
  down: "down",
  stalled: "stalled",
  busy: "slow, as expected",
  held: "paused in the debugger",
};
const MARKS: Record<MarkKind, { glyph: string; label: string }> = {
  incident: { glyph: "✖", label: "job failure or slow rank" },
  finding: { glyph: "▼", label: "numerical error or warning" },
  consequence: { glyph: "×", label: "effect of a failure" },
  action: { glyph: "★", label: "your action" },
  restore: { glyph: "◇", label: "weights restored" },
  save: { glyph: "◆", label: "checkpoint saved" },
  signal: { glyph: "!", label: "signal" },
  quorum: { glyph: "○", label: "replicas regrouped" },
  skipped: { glyph: "▽", label: "skipped step" },
};

interface LaneProps {
  lane: Lane;
  window: Window;
  opener: Opener;
  /** The words for a time. */
  when(time: number): string;
  onFocus(text: string): void;
}

export function LaneView({ lane, window, opener, when, onFocus }: LaneProps) {
  const [from, to] = window;
  const spans = lane.spans.filter((span) => span.to > from && span.from < to);
  const describe = (mark: Mark) => `${lane.label}, at ${when(mark.time)}: ${mark.text}`;
  return (
    <div class="row lane" data-lane={lane.label}>
      <span class="name">{lane.label}</span>
      <div class="track">
        {spans.map((span, index) => {
          const left = Math.max(0, shareOf(window, span.from));
          const width = Math.min(1, shareOf(window, span.to)) - left;
          const style = { left: percent(left), width: percent(width) };
          return <div key={index} class={`span ${span.kind}`} style={style} data-tip={span.text} />;
        })}
        {lane.marks.map((mark, index) => {
          const { kind, time, target } = mark;
          if (time < from || time > to) return null;
          const opens = target && opener.canOpen(target);
          return (
            <button
              key={index}
              type="button"
              tabIndex={-1}
              class={`mark ${kind}${opens ? " opens" : ""}`}
              style={{ left: percent(shareOf(window, time)) }}
              data-time={time}
              data-tip={`${when(time)}: ${mark.text}`}
              aria-label={describe(mark)}
              onFocus={() => onFocus(describe(mark))}
              onBlur={() => onFocus("")}
              onClick={() => opens && opener.open(target)}
            >
              {MARKS[kind].glyph}
            </button>
          );
        })}
      </div>
    </div>
  );
}

export function Legend({ lanes }: { lanes: Lane[] }) {
  const used = new Set(lanes.flatMap((it) => [...it.spans, ...it.marks]).map(({ kind }) => kind));
  const isUsed = ([kind]: [string, unknown]) => used.has(kind as MarkKind);
  return (
    <ul class="legend muted" aria-label="Legend">
      {Object.entries(SPANS)
        .filter(isUsed)
        .map(([kind, label]) => (
          <li key={kind}>
            <span class={`swatch ${kind}`} /> {label}
          </li>
        ))}
      {Object.entries(MARKS)
        .filter(isUsed)
        .map(([kind, { glyph, label }]) => (
          <li key={kind}>
            <span class={`glyph ${kind}`}>{glyph}</span> {label}
          </li>
        ))}
    </ul>
  );
}
