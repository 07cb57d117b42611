import { useLayoutEffect, useRef } from "preact/hooks";
import { type Cell, type Cells, GRID, matrixOf } from "../../src/checkpoint/picture";
import { rowMajorStrides } from "../../src/checkpoint/views/blocks";
import { elementCount } from "../../src/numeric/tensor";
import { formatNumber, formatShape } from "../../src/protocol/format";
import { IndexBox } from "./index-box";

interface ValueGridProps {
  cells: Cells;
  index: number;
  isScaled: boolean;
  onPick(index: number): void;
}

const FIELDS = ["sign", "exponent", "mantissa"];
const MOVES: Record<string, [rows: number, columns: number]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-GRID.rows, 0],
  PageDown: [GRID.rows, 0],
};

export function ValueGrid({ cells, index, isScaled, onPick }: ValueGridProps) {
  const { shape, rows } = cells;
  const matrix = matrixOf(shape);
  const strides = rowMajorStrides(shape);
  const last = elementCount(shape) - 1;
  const positionOf = (at: number) =>
    shape.map((size, axis) => Math.floor(at / (strides[axis] as number)) % size);
  const picked = rows.flat().find((cell) => cell.index === index);

  const grid = useRef<HTMLTableElement>(null);
  useLayoutEffect(() => {
    // The focus follows the arrows, or Enter would go back to where they began.
    if (!grid.current?.contains(document.activeElement)) return;
    grid.current.querySelector<HTMLElement>("[aria-pressed=true]")?.focus();
  }, [picked]);

  function move(down: number, right: number): void {
    const clamp = (value: number, size: number) => Math.max(0, Math.min(size - 1, value));
    const row = clamp(Math.floor(index / matrix.columns) + down, matrix.rows);
    onPick(
      Math.min(
        last,
        row * matrix.columns + clamp((index % matrix.columns) + right, matrix.columns),
      ),
    );
  }

  function onKeyDown(event: KeyboardEvent): void {
    const step = MOVES[event.key];
    if (!step) return;
    event.preventDefault();
    move(...step);
  }

  if (rows.length === 0) return <p class="muted">It has no values.</p>;
  const pager = (direction: string, down: number, right: number) => (
    <button
      type="button"
      class={`link codicon codicon-chevron-${direction}`}
      aria-label={`Page ${direction}`}
      onClick={() => move(down, right)}
    />
  );
  return (
    <figure class="values" aria-label="Values">
      <figcaption>
        <IndexBox shape={shape} position={positionOf(index)} onPick={onPick} />
        {pager("up", -GRID.rows, 0)}
        {pager("down", GRID.rows, 0)}
        {pager("left", 0, -GRID.columns)}
        {pager("right", 0, GRID.columns)}
      </figcaption>
      <table ref={grid} onKeyDown={onKeyDown}>
        <tbody>
          {rows.map((row, line) => (
            <tr key={line}>
              {row.map((cell, column) => (
                <td key={column}>
                  <button
                    type="button"
                    class={
                      Number.isNaN(cell.value) ? "nan" : Number.isFinite(cell.value) ? "" : "inf"
                    }
                    tabIndex={cell === (picked ?? rows[0]?.[0]) ? 0 : -1}
                    aria-pressed={cell === picked}
                    data-tip={formatShape(positionOf(cell.index))}
                    onClick={() => onPick(cell.index)}
                  >
                    {formatNumber(cell.value)}
                  </button>
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {picked && <Bits cell={picked} isScaled={isScaled} />}
    </figure>
  );
}

function Bits({ cell: { stored, value, bits }, isScaled }: { cell: Cell; isScaled: boolean }) {
  return (
    <p class="bits" role="status" aria-label="Bits">
      <code>
        {bits.map((field, place) => {
          const name = bits.length > 1 ? FIELDS[place] : undefined;
          return (
            <span key={place} class={name} data-tip={name}>
              {field}{" "}
            </span>
          );
        })}
      </code>
      = {stored}
      {isScaled && `, scaled ${formatNumber(value)}`}
    </p>
  );
}
