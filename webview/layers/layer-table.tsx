import { useState } from "preact/hooks";
import { elementCount } from "../../src/numeric/tensor";
import { counted, formatShape } from "../../src/protocol/format";
import type { LayerRow } from "../../src/quantize/model/rows";
import {
  describeDecision,
  effectColumns,
  errorOf,
  keyOf,
  type ModelTable,
  needsCare,
  recipesIn,
} from "../../src/quantize/model/table";
import { Button } from "../shared/controls";
import { ToneIcon } from "../shared/notice";

const TONES = { keep: "warning", convert: "ok", unknown: "info" } as const;

/** A large MoE has tens of thousands of layers, and a table of them all would freeze the page. */
const ROWS_AT_ONCE = 300;

const BY_NAME = new Intl.Collator("en", { numeric: true });

type Order = (a: LayerRow, b: LayerRow) => number;

/** The rows come worst first, which is the order of the Decision column. */
export function LayerTable({ table, open }: { table: ModelTable; open(name: string): void }) {
  const [sorting, setSorting] = useState({ title: "Decision", isReversed: false });
  const [listed, setListed] = useState(ROWS_AT_ONCE);
  const recipes = recipesIn(table);
  const effects = effectColumns(table);
  const sqnrOf = ({ results }: LayerRow, recipe: string) =>
    results.find((it) => it.recipe === recipe)?.sqnrDb ?? Infinity;
  const columns: [string, Order][] = [
    ["Layer", (a, b) => BY_NAME.compare(a.name, b.name)],
    ["Decision", () => 0],
    ["Shape", (a, b) => elementCount(b.shape) - elementCount(a.shape)],
    ...effects.map(({ title, size }): [string, Order] => [title, (a, b) => size(b) - size(a) || 0]),
    ...recipes.map(({ recipe, label }): [string, Order] => [
      label,
      (a, b) => sqnrOf(a, recipe) - sqnrOf(b, recipe) || 0,
    ]),
  ];
  const rows = table.rows.toSorted(
    columns.find(([title]) => title === sorting.title)?.[1] ?? (() => 0),
  );
  if (sorting.isReversed) rows.reverse();

  return (
    <section class="ranking">
      <table class="layers" aria-label="Layers">
        <caption class="muted">{keyOf(table)}</caption>
        <thead>
          <tr>
            {columns.map(([title]) => {
              const isSorted = title === sorting.title;
              const direction = sorting.isReversed ? "descending" : "ascending";
              return (
                <th key={title} scope="col" aria-sort={isSorted ? direction : undefined}>
                  <button
                    type="button"
                    onClick={() =>
                      setSorting({ title, isReversed: isSorted && !sorting.isReversed })
                    }
                  >
                    {title}
                    {isSorted && (
                      <span
                        class={`codicon codicon-chevron-${sorting.isReversed ? "up" : "down"}`}
                      />
                    )}
                  </button>
                </th>
              );
            })}
          </tr>
        </thead>
        {rows.slice(0, listed).map((row) => (
          <tbody key={row.name}>
            <tr>
              <th scope="row">
                <button type="button" class="link" onClick={() => open(row.name)}>
                  {row.name}
                </button>
              </th>
              <td>
                <ToneIcon tone={needsCare(row) ? "warning" : TONES[row.decision]} />{" "}
                {row.decision === "keep" ? "keep high precision" : describeDecision(row)}
              </td>
              <td>{formatShape(row.shape)}</td>
              {effects.map(({ title, cell }) => (
                <td key={title} class="effect">
                  {cell(row)}
                </td>
              ))}
              {recipes.map(({ recipe }) => (
                <td key={recipe}>{errorOf(row, recipe)}</td>
              ))}
            </tr>
            {row.reason && (
              <tr class="reason">
                <td class="muted" colSpan={columns.length}>
                  <p>{row.reason}</p>
                </td>
              </tr>
            )}
          </tbody>
        ))}
      </table>
      {rows.length > listed && (
        <p class="more">
          <Button appearance="secondary" onClick={() => setListed(listed + ROWS_AT_ONCE)}>
            Show More
          </Button>
          <span class="muted">{counted(rows.length - listed, "layer")} not shown</span>
        </p>
      )}
    </section>
  );
}
