import { useState } from "preact/hooks";
import { rowMajorStrides } from "../../src/checkpoint/views/blocks";
import { formatShape } from "../../src/protocol/format";

interface IndexBoxProps {
  shape: readonly number[];
  position: number[];
  onPick(index: number): void;
}

/** Shows where the picked value is, and goes to a position that is typed. */
export function IndexBox({ shape, position, onPick }: IndexBoxProps) {
  // The page is drawn again at each report of progress, which must not put the position back.
  const [typed, setTyped] = useState<string>();

  function commit(): void {
    const index = typed === undefined ? undefined : indexOf(typed, shape);
    if (index !== undefined) onPick(index);
    setTyped(undefined);
  }

  function onKeyDown({ key }: KeyboardEvent): void {
    if (key === "Enter") commit();
    if (key === "Escape") setTyped(undefined);
  }

  return (
    <input
      aria-label="Index"
      value={typed ?? formatShape(position)}
      onInput={(event) => setTyped(event.currentTarget.value)}
      onKeyDown={onKeyDown}
      onBlur={commit}
    />
  );
}

/** The row-major index. As in Python, -1 is the last along its dimension. */
function indexOf(text: string, shape: readonly number[]): number | undefined {
  const numbers = text.match(/-?\d+/g)?.map(Number);
  if (!numbers) return undefined;
  const strides = rowMajorStrides(shape);
  return shape.reduce((index, size, axis) => {
    const given = numbers[axis] ?? 0;
    const place = Math.max(0, Math.min(size - 1, given < 0 ? size + given : given));
    return index + place * (strides[axis] as number);
  }, 0);
}
