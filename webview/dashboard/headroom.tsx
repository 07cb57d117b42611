import { counted } from "../../src/protocol/format";
import type { HeadroomCell, HeadroomMap } from "../../src/run/headroom-history";
import type { StepRange } from "../../src/run/series";
import "./headroom.css";

/** With this many bits or more, a cell is as pale as it gets. */
const PLENTY = 12;
const LEGEND_BITS = [12, 8, 4, 2, 0];

export function HeadroomView({ map }: { map: HeadroomMap }) {
  const { columns, rows, roomier } = map;
  const ticks = new Set([0, 0.25, 0.5, 0.75].map((at) => Math.floor(at * columns.length)));
  return (
    <section class="headroom">
      <h2>
        Headroom{" "}
        <span class="muted">bits from each layer's largest output to its dtype's limit</span>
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
          {rows.map(({ layer, cells }) => (
            <tr key={layer}>
              <th scope="row" data-tip={layer}>
                <bdi>{layer}</bdi>
              </th>
              {columns.map((column, index) => (
                <Cell
                  key={column.first}
                  cell={cells[index] ?? null}
                  at={`${layer}, ${steps(column)}`}
                />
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
        {roomier > 0 && <span class="unit">{counted(roomier, "roomier layer")} not shown</span>}
      </p>
    </section>
  );
}

function Cell({ cell, at }: { cell: HeadroomCell; at: string }) {
  if (cell === null) return <td data-tip={`${at}: no finite output measured`} />;
  if (cell === "overflow") {
    return (
      <td class="overflow" data-tip={`${at}: overflow`}>
        ×
      </td>
    );
  }
  const text = `${cell.toFixed(1)} bits`;
  return <td style={shade(cell)} aria-label={text} data-tip={`${at}: ${text}`} />;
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
