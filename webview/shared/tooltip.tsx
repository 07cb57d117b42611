import { useEffect, useState } from "preact/hooks";
import "./tooltip.css";

const GAP = 14;

/** Shows the `data-tip` text of whatever is under the pointer or was tabbed to. A page needs one. */
export function Tooltip() {
  const [tip, setTip] = useState<{ text: string; x: number; y: number }>();
  useEffect(() => {
    const listening = new AbortController();
    const options = { signal: listening.signal, capture: true };
    const follow = ({ target, clientX: x, clientY: y }: PointerEvent) => {
      const text = (target as Element).closest("[data-tip]")?.getAttribute("data-tip");
      setTip(text ? { text, x, y } : undefined);
    };
    const followFocus = ({ key, target }: KeyboardEvent) => {
      if (key !== "Tab") return;
      const text = (target as Element).closest("[data-tip]")?.getAttribute("data-tip");
      const { left: x, bottom: y } = (target as Element).getBoundingClientRect();
      if (text) setTip({ text, x, y });
    };
    document.addEventListener("pointermove", follow, options);
    document.addEventListener("keyup", followFocus, options);
    for (const event of ["pointerout", "scroll", "keydown", "focusout"]) {
      document.addEventListener(event, () => setTip(undefined), options);
    }
    return () => listening.abort();
  }, []);
  if (!tip) return null;

  // It opens toward the middle of the page, where there is always room.
  const { x, y } = tip;
  const { clientWidth: width, clientHeight: height } = document.documentElement;
  const style = {
    ...(x < width / 2 ? { left: `${x + GAP}px` } : { right: `${width - x + GAP}px` }),
    ...(y < height / 2 ? { top: `${y + GAP}px` } : { bottom: `${height - y + GAP}px` }),
  };
  return (
    <div class="tooltip" role="tooltip" style={style}>
      {tip.text}
    </div>
  );
}
