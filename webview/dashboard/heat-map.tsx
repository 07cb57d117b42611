import type { ComponentChildren } from "preact";
import type { StepRange } from "../../src/run/series";
import { CellReader } from "../shared/cell-reader";
import "./heat-map.css";

export interface HeatCell {
  /** Its value in words. */
  text: string;
  style?: { background: string };
  class?: string;
  glyph?: string;
}

interface HeatMapProps {
  /** A class for the section. */
  name: string;
  title: string;
  meaning: string;
  columns: StepRange[];
  rows: { layer: string; cells: HeatCell[]; summary: string }[];
  summaryTitle: string;
  /** The legend. */
  children: ComponentChildren;
}

/** A row for each layer, and a column for each span of measured steps. */
export function HeatMap(props: HeatMapProps) {
  const { name, title, meaning, columns, rows, summaryTitle, children } = props;
  const ticks = new Set([0, 0.25, 0.5, 0.75].map((at) => Math.floor(at * columns.length)));
  const tipOf = (row: number, column: number) =>
    `${rows[row]?.layer}, ${steps(columns[column] as StepRange)}: ${rows[row]?.cells[column]?.text}`;
  return (
    <section class={`heat-map ${name}`}>
      <CellReader
        label={`${title} cells`}
        count={rows.length * columns.length}
        columns={columns.length}
        tipOf={(cell) => tipOf(Math.floor(cell / columns.length), cell % columns.length)}
      />
      <h2>
        {title} <span class="muted">{meaning}</span>
      </h2>
      <table aria-label={`${title} by layer and step`} style={{ "--columns": columns.length }}>
        <thead>
          <tr class="muted">
            <th scope="col">measured on step</th>
            {columns.map(({ first }, index) => (
              <th key={first} scope="col" class="step">
                {ticks.has(index) && first}
              </th>
            ))}
            <th scope="col" class="summary">
              {summaryTitle}
            </th>
          </tr>
        </thead>
        <tbody>
          {rows.map(({ layer, cells, summary }, row) => (
            <tr key={layer}>
              <th scope="row" data-tip={layer}>
                <bdi>{layer}</bdi>
              </th>
              {cells.map((cell, index) => (
                <td
                  key={columns[index]?.first}
                  class={cell.class}
                  style={cell.style}
                  aria-label={cell.text}
                  data-tip={tipOf(row, index)}
                >
                  {cell.glyph}
                </td>
              ))}
              <td class="summary">{summary}</td>
            </tr>
          ))}
        </tbody>
      </table>
      <p class="legend muted">{children}</p>
    </section>
  );
}

function steps({ first, last }: StepRange): string {
  return first === last ? `step ${first}` : `steps ${first}–${last}`;
}
