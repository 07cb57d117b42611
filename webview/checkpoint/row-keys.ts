import type { RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ROW_HEIGHT } from "./visible-rows";

/**
 * Makes a list of thousands of rows one stop for Tab, with arrows to move inside it. The rows from
 * `first` to `end` exist, and each has a button in its `.name`.
 */
export function useRowKeys(
  scroller: RefObject<HTMLElement | null>,
  { count, first, end }: { count: number; first: number; end: number },
) {
  const [active, setActive] = useState(0);
  /** The row that takes the focus as soon as it exists. */
  const wanted = useRef<number | undefined>(undefined);
  useLayoutEffect(() => {
    if (wanted.current === undefined) return;
    const selector = `[aria-rowindex="${wanted.current + 2}"] .name > button`;
    const button = scroller.current?.querySelector<HTMLElement>(selector);
    button?.focus({ preventScroll: true });
    if (button) wanted.current = undefined;
  });

  function onKeyDown(event: KeyboardEvent): void {
    const list = scroller.current;
    if (!list) return;
    // Less the header, which covers the top row.
    const page = Math.max(1, Math.floor(list.clientHeight / ROW_HEIGHT) - 1);
    const moves = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page };
    const move = { ...moves, Home: -count, End: count }[event.key];
    if (move === undefined) return;
    event.preventDefault();
    const next = Math.max(0, Math.min(count - 1, active + move));
    const [highest, lowest] = [next * ROW_HEIGHT, (next + 2) * ROW_HEIGHT - list.clientHeight];
    list.scrollTop = Math.min(highest, Math.max(lowest, list.scrollTop));
    if (next !== active) wanted.current = next;
    setActive(next);
  }

  const tabStop = active >= first && active < end ? active : Math.floor((first + end) / 2);
  return { tabStop, setActive, onKeyDown };
}
