import { counted } from "../../src/protocol/format";
import type { HeadroomCell, HeadroomMap } from "../../src/run/headroom-history";
import type { StepRange } from "../../src/run/series";
import { CellReader } from "../shared/cell-reader";
import "./headroom.css";

/** With this many bits or more, a cell is as pale as it gets. */
const PLENTY = 12;
const LEGEND_BITS = [12, 8, 4, 2, 0];

export function HeadroomView({ map }: { map: HeadroomMap }) {
  const { columns, rows, roomier } = map;
  const ticks = new Set([0, 0.25, 0.5, 0.75].map((at) => Math.floor(at * columns.length)));
  const tipOf = (row: number, column: number) => {
    const [{ layer, cells }, range] = [
      rows[row] as HeadroomMap["rows"][number],
      columns[column] as StepRange,
    ];
    return `${layer}, ${steps(range)}: ${describeCell(cells[column] ?? null)}`;
  };
  return (
    <section class="headroom">
      <CellReader
        label="Headroom cells"
        count={rows.length * columns.length}
        columns={columns.length}
        tipOf={(cell) => tipOf(Math.floor(cell / columns.length), cell % columns.length)}
      />
      <h2>
        Headroom{" "}
        <span class="muted">
          how many times each layer's largest output can double before it overflows
        </span>
      </h2>
      <table aria-label="Headroom by layer and step" style={{ "--columns": columns.length }}>
        <thead>
          <tr class="muted">
            <th scope="col">measured on step</th>
            {columns.map(({ first }, index) => (
              <th key={first} scope="col" class="step">
                {ticks.has(index) && first}
              </th>
            ))}
            <th scope="col" class="least">
              least
            </th>
          </tr>
        </thead>
        <tbody>
          {rows.map(({ layer, cells }, row) => (
            <tr key={layer}>
              <th scope="row" data-tip={layer}>
                <bdi>{layer}</bdi>
              </th>
              {columns.map((column, index) => (
                <Cell key={column.first} cell={cells[index] ?? null} tip={tipOf(row, index)} />
              ))}
              <td class="least">{least(cells)}</td>
            </tr>
          ))}
        </tbody>
      </table>
      <p class="legend muted">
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
      </p>
    </section>
  );
}

function Cell({ cell, tip }: { cell: HeadroomCell; tip: string }) {
  if (cell === null) return <td class="unknown" data-tip={tip} />;
  if (cell === "overflow") {
    return (
      <td class="overflow" data-tip={tip}>
        ×
      </td>
    );
  }
  return <td style={shade(cell)} aria-label={describeCell(cell)} data-tip={tip} />;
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

function steps({ first, last }: StepRange): string {
  return first === last ? `step ${first}` : `steps ${first}–${last}`;
}
