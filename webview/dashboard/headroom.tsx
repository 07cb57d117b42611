import { counted } from "../../src/protocol/format";
import type { HeadroomCell, HeadroomMap } from "../../src/run/headroom-history";
import { type HeatCell, HeatMap } from "./heat-map";

/** With this many bits or more, a cell is as pale as it gets. */
const PLENTY = 12;
const LEGEND_BITS = [12, 8, 4, 2, 0];

export function HeadroomView({ map }: { map: HeadroomMap }) {
  const { columns, rows, roomier } = map;
  return (
    <HeatMap
      name="headroom"
      title="Headroom"
      meaning="how many times each layer's largest output can double before it overflows"
      columns={columns}
      summaryTitle="least"
      rows={rows.map(({ layer, cells }) => ({
        layer,
        cells: cells.map(heatCell),
        summary: least(cells),
      }))}
    >
      {LEGEND_BITS.map((bits) => (
        <span key={bits}>
          <span class="swatch" style={shade(bits)} /> {bits === PLENTY ? `${bits}+ bits` : bits}
        </span>
      ))}
      <span>
        <span class="swatch overflow">×</span> overflow
      </span>
      <span>
        <span class="swatch unknown" /> NaN, or not measured
      </span>
      {roomier > 0 && (
        <span class="unit">{counted(roomier, "layer")} with more headroom not shown</span>
      )}
    </HeatMap>
  );
}

function heatCell(cell: HeadroomCell): HeatCell {
  const text = describeCell(cell);
  if (cell === null) return { text, class: "unknown" };
  return cell === "overflow"
    ? { text, class: "overflow", glyph: "×" }
    : { text, style: shade(cell) };
}

function describeCell(cell: HeadroomCell): string {
  return typeof cell === "number" ? `${cell.toFixed(1)} bits` : (cell ?? "NaN, or not measured");
}

function shade(bits: number) {
  const strength = 8 + 92 * (1 - Math.min(Math.max(bits, 0), PLENTY) / PLENTY) ** 2;
  return {
    background: `color-mix(in srgb, var(--vscode-charts-yellow) ${strength}%, transparent)`,
  };
}

function least(cells: HeadroomCell[]): string {
  if (cells.includes("overflow")) return "overflow";
  return Math.min(...cells.filter((cell) => typeof cell === "number")).toFixed(1);
}
