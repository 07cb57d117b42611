import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** Rows drawn beyond each edge, so that scrolling and tabbing find them already there. */
const OVERSCAN = 12;

/** Which rows of equal height the element given `scroller` shows, as it scrolls and resizes. */
export function useVisibleRows(count: number, rowHeight: number) {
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

  const end = Math.min(count, Math.ceil((view.top + view.height) / rowHeight) + OVERSCAN);
  const first = Math.min(end, Math.max(0, Math.floor(view.top / rowHeight) - OVERSCAN));
  return { scroller, first, end };
}
