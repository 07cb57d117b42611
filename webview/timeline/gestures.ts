// Zooming and panning, by pointer and by keyboard.
import { useState } from "preact/hooks";
import type { Window } from "../../src/run/timeline/model";
import { panned, timeAt, zoomed } from "./axis";

/** A shorter drag is a click. */
const LEAST_DRAG_PIXELS = 6;

export const KEYS_HELP =
  "Drag, or Ctrl and the wheel, to zoom. Keys: + and − zoom, ← and → pan, 0 shows all, ↓ and ↑ go through the events, Enter opens one.";

export function useGestures(window: Window, show: (window: Window | undefined) => void) {
  /** Both as shares of the window. */
  const [pointer, setPointer] = useState<number>();
  const [anchor, setAnchor] = useState<number>();

  const locate = ({ currentTarget, clientX }: MouseEvent) => {
    const axis = (currentTarget as Element).querySelector(".axis") as Element;
    const { left, width } = axis.getBoundingClientRect();
    return { share: Math.max(0, Math.min(1, (clientX - left) / width)), width };
  };
  const handlers = {
    onPointerDown: (event: PointerEvent) => event.button === 0 && setAnchor(locate(event).share),
    onPointerMove: (event: PointerEvent) => setPointer(locate(event).share),
    onPointerUp: endDrag,
    onPointerLeave(event: PointerEvent) {
      endDrag(event);
      setPointer(undefined);
    },
    onDblClick: () => show(undefined),
    onWheel(event: WheelEvent) {
      const { share, width } = locate(event);
      const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (event.ctrlKey || event.metaKey) show(zoomed(window, 2 ** (event.deltaY / 200), share));
      else if (isSideways) show(panned(window, event.deltaX / width));
      else return;
      event.preventDefault();
    },
    onKeyDown(event: KeyboardEvent) {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const plot = event.currentTarget as HTMLElement;
      if (event.key === "ArrowDown" || event.key === "ArrowUp") {
        focusNextMark(plot, event.key === "ArrowDown" ? 1 : -1);
      } else {
        const next = windowAfterKey(event.key, window);
        if (next === null) return;
        plot.focus(); // the mark that has the focus may be about to go
        show(next);
      }
      event.preventDefault();
    },
  };

  function endDrag(event: PointerEvent) {
    const { share, width } = locate(event);
    setAnchor(undefined);
    if (anchor === undefined || Math.abs(share - anchor) * width < LEAST_DRAG_PIXELS) return;
    show([timeAt(window, Math.min(anchor, share)), timeAt(window, Math.max(anchor, share))]);
  }

  return { pointer, anchor, handlers };
}

/** Null for a key that does nothing here. */
function windowAfterKey(key: string, window: Window): Window | undefined | null {
  if (key === "+" || key === "=") return zoomed(window, 0.5);
  if (key === "-") return zoomed(window, 2);
  if (key === "ArrowLeft" || key === "ArrowRight")
    return panned(window, key === "ArrowLeft" ? -0.25 : 0.25);
  return key === "0" ? undefined : null;
}

function focusNextMark(plot: HTMLElement, direction: 1 | -1): void {
  const marks = [...plot.querySelectorAll<HTMLElement>(".mark")].sort(
    (a, b) => Number(a.dataset.time) - Number(b.dataset.time),
  );
  const current = marks.indexOf(document.activeElement as HTMLElement);
  const next = current < 0 ? (direction === 1 ? 0 : -1) : (current + direction) % marks.length;
  marks.at(next)?.focus();
}
