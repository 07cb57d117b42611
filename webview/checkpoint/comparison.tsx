import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import {
  DIFF_COLUMNS,
  type DiffColumn,
  isNotable,
  nonFiniteFirst,
  severityOf,
} from "../../src/checkpoint/diff/describe";
import type { TensorDiff } from "../../src/checkpoint/diff/diff";
import { Button, TextField } from "../shared/controls";
import { Notice, ToneIcon } from "../shared/notice";
import type { Comparison } from "./state";
import { ROW_HEIGHT, useVisibleRows } from "./visible-rows";

const ICON_WIDTH = 20;

const CLASSES = [
  "clipped",
  "status",
  "dtype",
  "shape wide-only",
  "number",
  "number medium-up",
  "number",
  "number wide-only",
  "number medium-up",
];

export function ComparisonView({
  comparison,
  onSwap,
  onClose,
}: {
  comparison: Comparison;
  onSwap(): void;
  onClose(): void;
}) {
  const { a, b, rows, diff } = comparison;
  const [query, setQuery] = useState("");
  const [showsSame, setShowsSame] = useState(false);
  const shown = useMemo(() => {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (row: TensorDiff) => `${row.name} ${DIFF_COLUMNS[1]?.cell(row)}`.toLowerCase();
    return nonFiniteFirst(rows).filter(
      (row) => (showsSame || isNotable(row)) && words.every((word) => textOf(row).includes(word)),
    );
  }, [rows, rows.length, query, showsSame]);
  return (
    <>
      <header>
        <h1>Comparison</h1>
        <span class="muted">
          A is {a} · B is {b}
        </span>
      </header>
      {diff.phase === "failed" && (
        <Notice tone="error" role="alert" label="Failure">
          <p>{diff.message}</p>
        </Notice>
      )}
      {diff.phase === "outdated" && (
        <Notice tone="warning" role="status" label="Out of date">
          <p>{diff.message}</p>
        </Notice>
      )}
      {diff.phase === "running" && (
        <span role="status">Comparing… {Math.floor(diff.fraction * 100)}%</span>
      )}
      {diff.phase === "done" && (
        <ul class="verdicts" aria-label="Verdict">
          {diff.verdicts.map((verdict, index) => {
            const tone = diff.nonFinite[index]?.severity;
            const isMain =
              diff.nonFinite[0]?.severity === "error"
                ? tone === "error"
                : index === diff.nonFinite.length;
            return (
              <li key={verdict}>
                {tone && <ToneIcon tone={tone} label={tone} />}{" "}
                {isMain ? <strong>{verdict}</strong> : verdict}
              </li>
            );
          })}
          {diff.note && <li class="muted">{diff.note}</li>}
        </ul>
      )}
      <div class="toolbar">
        <TextField label="Search by name or status" value={query} onChange={setQuery} />
        <label>
          <input type="checkbox" checked={showsSame} onChange={() => setShowsSame(!showsSame)} />
          Show unchanged
        </label>
        <span class="buttons">
          <Button appearance="secondary" onClick={onSwap}>
            Swap A and B
          </Button>
          <Button appearance="secondary" onClick={onClose}>
            {diff.phase === "running" ? "Cancel" : "Back to Tensors"}
          </Button>
        </span>
      </div>
      {diff.phase === "done" && shown.length === 0 && (
        <p class="muted">{query ? "No tensor matches the search." : "No tensor differs."}</p>
      )}
      <DiffTable query={query} rows={shown} />
    </>
  );
}

function DiffTable({ rows: byName, query }: { rows: TensorDiff[]; query: string }) {
  const [sorted, setSorted] = useState<DiffColumn>();
  const rows = useMemo(() => {
    const value = sorted?.value;
    return value ? byName.toSorted((a, b) => (value(b) || 0) - (value(a) || 0) || 0) : byName;
  }, [byName, sorted]);
  const { scroller, first, end } = useVisibleRows(rows.length);
  useLayoutEffect(() => scroller.current?.scrollTo(0, 0), [query, sorted]);
  // The names get all the room that the other columns can spare.
  const [hasNewShape, status, dtype] = useMemo(
    () => [
      byName.some(({ a, b }) => `${a?.shape}` !== `${b?.shape}`),
      widthOf(DIFF_COLUMNS[1], byName, byName.some(severityOf) ? ICON_WIDTH : 0),
      widthOf(DIFF_COLUMNS[2], byName),
    ],
    [byName],
  );
  return (
    <div class="list" ref={scroller} style={{ "--row-height": `${ROW_HEIGHT}px` }}>
      <table
        class={hasNewShape ? "diff" : "diff same-shapes"}
        style={{ "--status": status, "--dtype": dtype }}
        aria-label="Differences"
        aria-rowcount={rows.length + 1}
      >
        <thead>
          <tr>
            {DIFF_COLUMNS.map((column, index) => (
              <th
                key={column.title}
                class={column.value ? `${CLASSES[index]} sorts` : CLASSES[index]}
                aria-sort={column === sorted ? "descending" : undefined}
                data-tip={column.meaning && `${column.meaning} Click for the largest first.`}
              >
                {column.value ? (
                  <button
                    type="button"
                    onClick={() => setSorted(column === sorted ? undefined : column)}
                  >
                    {column.title}
                  </button>
                ) : (
                  column.title
                )}
              </th>
            ))}
          </tr>
        </thead>
        <tbody style={{ "--above": first, "--below": rows.length - end }}>
          {rows.slice(first, end).map((row, offset) => (
            <tr key={first + offset} aria-rowindex={first + offset + 2}>
              {DIFF_COLUMNS.map(({ title, cell, align }, column) => (
                <td key={title} class={CLASSES[column]} data-tip={align ? undefined : cell(row)}>
                  {title === "Status" && <NonFiniteIcon row={row} />}
                  <bdi>{cell(row)}</bdi>
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function NonFiniteIcon({ row }: { row: TensorDiff }) {
  const tone = severityOf(row);
  return tone ? (
    <>
      <ToneIcon tone={tone} label={tone} />{" "}
    </>
  ) : null;
}

/** Of a column's longest text, with its padding. */
function widthOf(column: DiffColumn | undefined, rows: TensorDiff[], extra = 0): string {
  const longest = rows.reduce((most, row) => Math.max(most, column?.cell(row).length ?? 0), 6);
  return `calc(${longest}ch + ${16 + extra}px)`;
}
