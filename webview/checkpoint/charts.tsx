import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { matrixOf, type Picture } from "../../src/checkpoint/picture";
import { elementCount } from "../../src/numeric/tensor";
import { counted, formatNumber } from "../../src/protocol/format";
import { CellReader } from "../shared/cell-reader";

/** On a log scale, so that one outlier among millions still shows. */
export function Histogram({ min, max, counts }: Picture["histogram"]) {
  const tallest = Math.log1p(Math.max(...counts));
  const edge = (bin: number) => formatNumber(min + (bin / counts.length) * (max - min));
  const tipOf = (bin: number) =>
    `${edge(bin)} to ${edge(bin + 1)}: ${counted(counts[bin] ?? 0, "value")}`;
  return (
    <figure aria-label="Histogram">
      <CellReader label="Bars" count={counts.length} tipOf={tipOf} />
      <figcaption class="muted">
        {counts.length > 0 ? "Values, counted on a log scale" : "No finite values"}
      </figcaption>
      <div class="bars">
        {counts.map((count, bin) => (
          <span
            key={bin}
            data-tip={tipOf(bin)}
            style={{ "--share": Math.log1p(count) / tallest }}
          />
        ))}
      </div>
      {counts.length > 0 && (
        <div class="ends muted">
          <span>{formatNumber(min)}</span>
          <span>{formatNumber(max)}</span>
        </div>
      )}
    </figure>
  );
}

/** They show on dark and on light, so the canvas needs no repainting when the theme changes. */
const INK = { finite: "#3794ff", nan: "#e51400", inf: "#bf8803" };

function describeRegion({ cells, rows, columns }: Picture["heat"], cell: number): string {
  const peak = cells[cell] ?? -1;
  const found = Number.isFinite(peak)
    ? `up to ${formatNumber(peak)}`
    : `holds ${Number.isNaN(peak) ? "NaN" : "Inf"}`;
  const place = `${Math.floor(cell / columns) + 1} of ${rows} down, ${(cell % columns) + 1} of ${columns} across`;
  return `Region ${place}: ${peak < 0 ? "no values" : found}`;
}

export function HeatMap({
  picture: { shape, heat },
  onPick,
}: {
  picture: Picture;
  onPick(index: number): void;
}) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const finite = heat.cells.filter((peak) => peak >= 0 && peak < Infinity);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const [hovered, setHovered] = useState(0);
  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context) return;
    context.clearRect(0, 0, heat.columns, heat.rows);
    heat.cells.forEach((peak, cell) => {
      if (peak < 0) return;
      context.fillStyle = Number.isNaN(peak) ? INK.nan : peak === Infinity ? INK.inf : INK.finite;
      context.globalAlpha = Number.isFinite(peak)
        ? 0.08 + (0.92 * (peak - low)) / (high - low || 1)
        : 1;
      context.fillRect(cell % heat.columns, Math.floor(cell / heat.columns), 1, 1);
    });
  }, [heat]);

  /** Which cell of a grid of this size, laid over the canvas, is under the pointer. */
  function cellAt({ offsetX, offsetY }: MouseEvent, grid: { rows: number; columns: number }) {
    const { clientWidth = 1, clientHeight = 1 } = canvas.current ?? {};
    const place = (share: number, size: number) =>
      Math.max(0, Math.min(size - 1, Math.floor(share * size)));
    const { rows, columns } = grid;
    return place(offsetY / clientHeight, rows) * columns + place(offsetX / clientWidth, columns);
  }

  return (
    <figure aria-label="Heat map">
      <figcaption class="muted">Largest |x| by region</figcaption>
      <CellReader
        label="Regions"
        count={heat.cells.length}
        columns={heat.columns}
        tipOf={(cell) => describeRegion(heat, cell)}
      />
      <canvas
        ref={canvas}
        width={heat.columns}
        height={heat.rows}
        data-tip={`${describeRegion(heat, hovered)}. Click to see the values.`}
        onPointerMove={(event) => setHovered(cellAt(event, heat))}
        onClick={(event) =>
          onPick(Math.min(cellAt(event, matrixOf(shape)), elementCount(shape) - 1))
        }
      />
      <div class="ends muted">
        {finite.length > 0 && (
          <span>
            {formatNumber(low)} <span class="ramp" style={{ "--ink": INK.finite }} />{" "}
            {formatNumber(high)}
          </span>
        )}
        <span>
          {heat.cells.some(Number.isNaN) && <span style={{ color: INK.nan }}>■ NaN </span>}
          {heat.cells.includes(Infinity) && <span style={{ color: INK.inf }}>■ Inf</span>}
        </span>
      </div>
    </figure>
  );
}
