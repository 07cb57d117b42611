import { useLayoutEffect, useRef, useState } from "preact/hooks";

export const ROW_HEIGHT = 26;

/** Rows drawn beyond each edge, so that scrolling and tabbing find them already there. */
const OVERSCAN = 12;

/** Which rows of equal height the element given `scroller` shows, as it scrolls and resizes. */
export function useVisibleRows(count: number) {
  const scroller = useRef<HTMLDivElement>(null);
  const [view, setView] = useState({ top: 0, height: 0 });
  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element) return;
    const measure = () => setView({ top: element.scrollTop, height: element.clientHeight });
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    element.addEventListener("scroll", measure, { passive: true });
    measure();
    return () => {
      observer.disconnect();
      element.removeEventListener("scroll", measure);
    };
  }, []);

  const end = Math.min(count, Math.ceil((view.top + view.height) / ROW_HEIGHT) + OVERSCAN);
  const first = Math.min(end, Math.max(0, Math.floor(view.top / ROW_HEIGHT) - OVERSCAN));
  return { scroller, first, end };
}
