// The timeline itself, the same in the editor and in an exported report.
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Timeline, TimelineView, Window } from "../../src/run/timeline/model";
import { Tooltip } from "../shared/tooltip";
import { clamped, elapsed, percent, shareOf, ticksOf, timeAt, zoomed } from "./axis";
import { CurveView } from "./curve";
import { KEYS_HELP, useGestures } from "./gestures";
import { IncidentList } from "./incidents";
import { LaneView, Legend, type Opener } from "./lanes";
import "./timeline.css";
import "./lanes.css";

const UNFOLDED_AT_ONCE = 32;
/** A wheel sends dozens of events, and only the window where it stops needs detail. */
const SETTLE_MS = 80;

interface TimelineProps {
  timeline: Timeline;
  opener: Opener;
  /** Absent where there is nobody to ask for more. */
  onView?(view: TimelineView): void;
}

export function TimelinePlot({ timeline, opener, onView }: TimelineProps) {
  const { origin, duration, curves, lanes, folded, goodput, incidents } = timeline;
  const [zoom, setZoom] = useState<Window>();
  const [unfolded, setUnfolded] = useState(0);
  const [focused, setFocused] = useState("");
  const [from, to] = zoom ?? [0, duration];
  const window = useMemo((): Window => [from, to], [from, to]);
  const show = (next: Window | undefined) => setZoom(next && clamped(next, duration));
  const { pointer, anchor, handlers } = useGestures(window, show);
  const [axis, pixels] = useWidth();

  useEffect(() => {
    // Wider than what is shown, so that a small pan or zoom has something to draw at once.
    const ask = () => onView?.({ window: zoom && zoomed(zoom, 1.5), unfolded });
    const timer = setTimeout(ask, SETTLE_MS);
    return () => clearTimeout(timer);
  }, [zoom, unfolded]);

  const when = (time: number) => elapsed(time, (to - from) / 500);
  const at = pointer === undefined ? undefined : timeAt(window, pointer);
  // The pointer moves far more often than anything that the lanes show.
  const laneViews = useMemo(
    () =>
      lanes.map((lane, index) => (
        <LaneView key={index} {...{ lane, window, opener, when }} onFocus={setFocused} />
      )),
    [lanes, window],
  );
  const ticks = ticksOf(window, pixels);
  const started = new Date(origin * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
  });
  return (
    <div class="timeline">
      <div class="toolbar">
        <p class="goodput">
          {goodput ? (
            <>
              {goodput}.{" "}
              <span class="muted">
                Goodput is the share of time since the first step that went into useful training.
                That includes saves, evaluations and a loss scaler's routine skips.
              </span>
            </>
          ) : (
            "Too few steps were recorded to tell how much time was lost."
          )}
        </p>
        <button
          type="button"
          aria-label="Zoom in"
          data-tip="Zoom in"
          onClick={() => show(zoomed(window, 0.5))}
        >
          +
        </button>
        <button
          type="button"
          aria-label="Zoom out"
          data-tip="Zoom out"
          disabled={!zoom}
          onClick={() => show(zoomed(window, 2))}
        >
          −
        </button>
        <button
          type="button"
          data-tip="Show the whole run"
          disabled={!zoom}
          onClick={() => show(undefined)}
        >
          All
        </button>
      </div>
      <div
        class="plot"
        role="application"
        aria-label="Timeline"
        aria-description={KEYS_HELP}
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it takes the keys that zoom and pan
        tabIndex={0}
        {...handlers}
      >
        <div class="overlay">
          {ticks.map(({ time }) => (
            <div key={time} class="grid" style={{ left: percent(shareOf(window, time)) }} />
          ))}
          {pointer !== undefined && (
            <div
              class="cursor"
              style={{
                left: percent(Math.min(pointer, anchor ?? pointer)),
                width: percent(Math.abs(pointer - (anchor ?? pointer))),
              }}
            />
          )}
        </div>
        {curves.map((curve) => (
          <CurveView key={curve.metric} curve={curve} window={window} at={at} />
        ))}
        {laneViews}
        <div class="row">
          <span class="name muted">{at === undefined ? "time" : when(at)}</span>
          <div class="track axis muted" ref={axis} data-tip={`Time since ${started}`}>
            {ticks.map(({ time, label }) => (
              <span
                key={time}
                style={{ left: percent(shareOf(window, time)), "--at": shareOf(window, time) }}
              >
                {label}
              </span>
            ))}
          </div>
        </div>
      </div>
      <p class="folding">
        {onView && folded > 0 && (
          <button
            type="button"
            class="link"
            onClick={() => setUnfolded(unfolded + UNFOLDED_AT_ONCE)}
          >
            Show {Math.min(folded, UNFOLDED_AT_ONCE)} more ranks
          </button>
        )}
        {unfolded > 0 && (
          <button type="button" class="link" onClick={() => setUnfolded(0)}>
            Fold healthy ranks
          </button>
        )}
      </p>
      <Legend lanes={lanes} />
      <p class={focused ? "focused" : "help muted"}>{focused || KEYS_HELP}</p>
      <IncidentList
        incidents={incidents}
        opener={opener}
        zoomTo={(span) => show(withMargin(span))}
      />
      <Tooltip />
    </div>
  );
}

function withMargin([from, to]: Window): Window {
  const margin = Math.max(0.5, (to - from) / 5);
  return [from - margin, to + margin];
}

function useWidth() {
  const element = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const resizes = new ResizeObserver(([entry]) => setWidth(entry?.contentRect.width ?? 0));
    resizes.observe(element.current as Element);
    return () => resizes.disconnect();
  }, []);
  return [element, width] as const;
}
