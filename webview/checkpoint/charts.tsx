import { useLayoutEffect, useRef } from "preact/hooks";
import { matrixOf, type Picture } from "../../src/checkpoint/picture";
import { elementCount } from "../../src/numeric/tensor";
import { counted, formatNumber } from "../../src/protocol/format";

/** On a log scale, so that one outlier among millions still shows. */
export function Histogram({ min, max, counts }: Picture["histogram"]) {
  const tallest = Math.log1p(Math.max(...counts));
  const edge = (bin: number) => formatNumber(min + (bin / counts.length) * (max - min));
  return (
    <figure aria-label="Histogram">
      <figcaption class="muted">
        {counts.length > 0 ? "Values, counted on a log scale" : "No finite values"}
      </figcaption>
      <div class="bars">
        {counts.map((count, bin) => (
          <span
            key={bin}
            data-tip={`${edge(bin)} to ${edge(bin + 1)}: ${counted(count, "value")}`}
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
  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context) return;
    const colour = (name: string) =>
      getComputedStyle(document.body).getPropertyValue(`--vscode-charts-${name}`);
    const [blue, red, yellow] = [colour("blue"), colour("red"), colour("yellow")];
    context.clearRect(0, 0, heat.columns, heat.rows);
    heat.cells.forEach((peak, cell) => {
      if (peak < 0) return;
      context.fillStyle = Number.isNaN(peak) ? red : peak === Infinity ? yellow : blue;
      context.globalAlpha = Number.isFinite(peak)
        ? 0.08 + (0.92 * (peak - low)) / (high - low || 1)
        : 1;
      context.fillRect(cell % heat.columns, Math.floor(cell / heat.columns), 1, 1);
    });
  }, [heat]);

  function pick({ offsetX, offsetY }: MouseEvent): void {
    const { clientWidth = 1, clientHeight = 1 } = canvas.current ?? {};
    const { rows, columns } = matrixOf(shape);
    const place = (share: number, size: number) =>
      Math.max(0, Math.min(size - 1, Math.floor(share * size)));
    const index =
      place(offsetY / clientHeight, rows) * columns + place(offsetX / clientWidth, columns);
    onPick(Math.min(index, elementCount(shape) - 1));
  }

  return (
    <figure aria-label="Heat map">
      <figcaption class="muted">Largest |x| by region</figcaption>
      <canvas ref={canvas} width={heat.columns} height={heat.rows} onClick={pick} />
      <div class="ends muted">
        <span>{finite.length > 0 && `${formatNumber(low)} to ${formatNumber(high)}`}</span>
        <span>
          {heat.cells.some(Number.isNaN) && <span class="nan">■ NaN </span>}
          {heat.cells.includes(Infinity) && <span class="inf">■ Inf</span>}
        </span>
      </div>
    </figure>
  );
}
