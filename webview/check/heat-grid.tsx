import "./heat-grid.css";
import { useEffect, useRef, useState } from "preact/hooks";
import { CellReader } from "../shared/cell-reader";

interface HeatGridProps {
  label: string;
  /** Row-major. Zero is left blank. */
  values: number[];
  columns: number;
  /** The labels at each end of each axis. */
  across: [string, string];
  down: [string, string];
  format(value: number): string;
  tipOf(cell: number): string;
}

/** One colour whose opacity shows the value, so it needs no repainting when the theme changes. */
const RGB = [232, 113, 10];
/** For Inf and NaN, which have no place on that scale. Blank would read as no error. */
const NOT_FINITE = [229, 20, 0];

export function HeatGrid({ label, values, columns, across, down, format, tipOf }: HeatGridProps) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const [hovered, setHovered] = useState(0);
  const rows = values.length / columns;
  const top = values.filter(Number.isFinite).reduce((most, value) => Math.max(most, value), 0);
  const allFinite = values.every(Number.isFinite);
  useEffect(() => {
    const image = new ImageData(columns, rows);
    values.forEach((value, cell) => {
      const opacity = value > 0 ? 20 + (235 * value) / top : 0;
      image.data.set(Number.isFinite(value) ? [...RGB, opacity] : [...NOT_FINITE, 255], cell * 4);
    });
    canvas.current?.getContext("2d")?.putImageData(image, 0, 0);
  }, [values, columns, rows, top]);

  const follow = ({ offsetX, offsetY, currentTarget }: PointerEvent) => {
    const { clientWidth, clientHeight } = currentTarget as Element;
    const place = (fraction: number, count: number) =>
      Math.min(Math.max(Math.floor(fraction * count), 0), count - 1);
    setHovered(
      place(offsetY / clientHeight, rows) * columns + place(offsetX / clientWidth, columns),
    );
  };
  return (
    <figure class="heat" aria-label={label}>
      <div class="ends down muted">
        <span>{down[0]}</span>
        {rows > 1 && <span>{down[1]}</span>}
      </div>
      <canvas
        ref={canvas}
        width={columns}
        height={rows}
        style={{ height: `${Math.min(Math.max(rows * 16, 32), 224)}px` }}
        data-tip={tipOf(Math.min(hovered, values.length - 1))}
        onPointerMove={follow}
      />
      <CellReader label={`Cells: ${label}`} count={values.length} columns={columns} tipOf={tipOf} />
      <div class="ends across muted">
        <span>{across[0]}</span>
        <span>
          {top === 0 && allFinite && "none anywhere"}
          {top > 0 && (
            <>
              0 <span class="ramp" style={{ "--heat": `rgb(${RGB})` }} /> {format(top)}
            </>
          )}
          {!allFinite && <span style={{ color: `rgb(${NOT_FINITE})` }}> ■ Inf or NaN</span>}
        </span>
        <span>{across[1]}</span>
      </div>
    </figure>
  );
}
