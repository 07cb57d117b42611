import { useState } from "preact/hooks";
import "./cell-reader.css";
import "./tooltip.css";

interface CellReaderProps {
  label: string;
  count: number;
  /** Of a row-major grid. Without it, the cells are one row. */
  columns?: number;
  /** It must say which cell that is, since nothing marks it. */
  tipOf(cell: number): string;
}

/** Lets the keys read a chart's cells, as the pointer does. It lies over its parent element. */
export function CellReader({ label, count, columns = count, tipOf }: CellReaderProps) {
  const [chosen, choose] = useState(0);
  if (count === 0) return null;
  const cell = Math.min(chosen, count - 1);
  const rowStart = cell - (cell % columns);
  const targets: Record<string, number> = {
    ArrowLeft: Math.max(cell - 1, rowStart),
    ArrowRight: Math.min(cell + 1, rowStart + columns - 1),
    ArrowUp: cell - columns,
    ArrowDown: cell + columns,
    Home: rowStart,
    End: rowStart + columns - 1,
  };
  const move = (event: KeyboardEvent) => {
    const target = targets[event.key];
    if (target === undefined) return;
    event.preventDefault();
    if (target >= 0 && target < count) choose(target);
  };
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: an application takes keys.
    <span class="cell-reader" role="application" aria-label={label} tabIndex={0} onKeyDown={move}>
      <output class="tooltip">{tipOf(cell)}</output>
    </span>
  );
}
