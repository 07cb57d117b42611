import { useLayoutEffect } from "preact/hooks";
import type { Statistics } from "../../src/numeric/statistics";
import { formatBytes } from "../../src/protocol/bytes";
import {
  counted,
  formatNumber,
  formatShape,
  formatShare,
  shortDtype,
} from "../../src/protocol/format";
import { describeNonFinite } from "../../src/quantize/verdict";
import { ToneIcon } from "../shared/notice";
import { useRowKeys } from "./row-keys";
import type { State } from "./state";
import type { Group, Leaf, Row } from "./tree";
import { ROW_HEIGHT, useVisibleRows } from "./visible-rows";

interface TensorListProps {
  state: State;
  rows: Row[];
  selected?: Leaf;
}

/** Only the rows in view exist; two spacers stand for the rest. */
export function TensorList({ state, rows, selected }: TensorListProps) {
  const { scroller, first, end } = useVisibleRows(rows.length);
  const { tabStop, setActive, onKeyDown } = useRowKeys(scroller, {
    count: rows.length,
    first,
    end,
  });
  useLayoutEffect(() => {
    const list = scroller.current;
    const top = selected ? rows.findIndex(({ node }) => node === selected) * ROW_HEIGHT : -1;
    if (!list || top < 0) return;
    const isInView =
      top >= list.scrollTop && top + 2 * ROW_HEIGHT <= list.scrollTop + list.clientHeight;
    if (!isInView) list.scrollTop = top - list.clientHeight / 2;
  }, [state.selection]);

  return (
    <div class="list" ref={scroller} style={{ "--row-height": `${ROW_HEIGHT}px` }}>
      <table aria-label="Tensors" aria-rowcount={rows.length + 1} onKeyDown={onKeyDown}>
        <thead>
          <tr aria-rowindex={1}>
            <th class="name">Tensor</th>
            <th class="dtype">Dtype</th>
            <th class="shape">Shape</th>
            <th class="number medium-up">Size</th>
            <th class="number medium-up" data-tip="The largest finite magnitude, as stored.">
              Max |x|
            </th>
            <th class="number wide-only" data-tip="The mean of the finite values, as stored.">
              Mean
            </th>
            <th class="number wide-only">Zeros</th>
            <th class="non-finite">NaN, Inf</th>
            <th class="action" aria-label="Action" />
          </tr>
        </thead>
        <tbody style={{ "--above": first, "--below": rows.length - end }}>
          {rows.slice(first, end).map((row, offset) => (
            <tr
              key={first + offset}
              aria-rowindex={first + offset + 2}
              aria-selected={row.node === selected}
              style={{ "--depth": row.depth }}
              onFocusIn={() => setActive(first + offset)}
            >
              {"children" in row.node ? (
                <GroupCells
                  state={state}
                  row={row}
                  isTabStop={first + offset === tabStop}
                  group={row.node}
                />
              ) : (
                <LeafCells
                  state={state}
                  row={row}
                  isTabStop={first + offset === tabStop}
                  leaf={row.node}
                />
              )}
            </tr>
          ))}
        </tbody>
      </table>
      <ListNote state={state} isEmpty={rows.length === 0} />
    </div>
  );
}

function ListNote({ state: { header, tree }, isEmpty }: { state: State; isEmpty: boolean }) {
  const [listed, count] = [tree.leaves.length, header?.count ?? 0];
  if (listed >= count && !isEmpty) return null;
  return (
    <p class="muted">
      {listed < count
        ? `${counted(count - listed, "tensor")} not listed yet.`
        : count === 0
          ? "This file holds no tensors. See its metadata."
          : "No tensor matches the search."}
    </p>
  );
}

function Clipped({ text, muted }: { text: string; muted?: boolean }) {
  return (
    <span class={muted ? "clipped muted" : "clipped"}>
      <bdi>{text}</bdi>
    </span>
  );
}

function NonFinite({ found, otherwise }: { found?: string | false; otherwise: string }) {
  return (
    <td class="non-finite" data-tip={found || undefined}>
      {found ? (
        <strong>
          <ToneIcon tone="error" /> {found}
        </strong>
      ) : (
        <span class="muted">{otherwise}</span>
      )}
    </td>
  );
}

interface CellsProps {
  state: State;
  row: Row;
  isTabStop: boolean;
}

function GroupCells({ state, row, isTabStop, group }: CellsProps & { group: Group }) {
  const toggle = () => {
    state.tree.setOpen(group, !row.isOpen);
    state.changed();
  };
  return (
    <>
      <th scope="row" class="name">
        <button
          type="button"
          tabIndex={isTabStop ? 0 : -1}
          aria-expanded={row.isOpen}
          onClick={toggle}
          onKeyDown={({ key }) => key === (row.isOpen ? "ArrowLeft" : "ArrowRight") && toggle()}
        >
          <span
            class={`codicon codicon-chevron-${row.isOpen ? "down" : "right"}`}
            aria-hidden="true"
          />
          <Clipped text={row.label} />
          {group.parameter && <Clipped text={`of ${group.parameter}`} muted />}
        </button>
      </th>
      <td class="dtype muted">{group.dtype ? shortDtype(group.dtype) : "mixed"}</td>
      <td class="shape muted">{counted(group.tensors, "tensor")}</td>
      <td class="number medium-up muted">{formatBytes(group.bytes)}</td>
      <td class="medium-up" />
      <td class="wide-only" />
      <td class="wide-only" />
      <NonFinite
        found={group.nonFinite > 0 && `in ${counted(group.nonFinite, "tensor")}`}
        otherwise={!row.isOpen && group.read === group.tensors ? "none" : ""}
      />
      <td />
    </>
  );
}

function LeafCells({
  state,
  row,
  isTabStop,
  leaf: { tensor, statistics },
}: CellsProps & { leaf: Leaf }) {
  const tabIndex = isTabStop ? 0 : -1;
  const { name, dtype, shape, bytes, absent } = tensor;
  const pending = absent || state.scan.phase !== "running" ? "–" : "…";
  const {
    absmax = pending,
    mean = pending,
    zeros = pending,
  } = statistics ? figures(statistics) : {};
  // Unless the row of its group says so.
  const owner = row.label.includes(".") && tensor.parameter ? `of ${tensor.parameter}` : undefined;
  const note = tensor.scales ?? owner ?? tensor.where ?? tensor.layout;
  return (
    <>
      <th scope="row" class="name" data-tip={[name, note].filter(Boolean).join(" · ")}>
        <button
          type="button"
          tabIndex={tabIndex}
          aria-label={`Show ${name}`}
          onClick={() => state.select(name)}
        >
          <span class="codicon" />
          <Clipped text={row.label || "(unnamed)"} />
          {note && <Clipped text={note} muted />}
        </button>
      </th>
      <td class="dtype">{shortDtype(dtype)}</td>
      <td class="shape" data-tip={`${formatShape(shape)}, ${formatBytes(bytes)}`}>
        {formatShape(shape)}
      </td>
      <td class="number medium-up">{formatBytes(bytes)}</td>
      <td class="number medium-up">{absmax}</td>
      <td class="number wide-only">{mean}</td>
      <td class="number wide-only">{zeros}</td>
      <NonFinite
        found={statistics && describeNonFinite(statistics)}
        otherwise={statistics ? "none" : absent ? "no values" : pending}
      />
      <td class="action">
        {!absent && (
          <button
            type="button"
            tabIndex={tabIndex}
            aria-label={`Check ${name}`}
            onClick={() => state.post({ type: "check", tensor: name })}
          >
            Check
          </button>
        )}
      </td>
    </>
  );
}

function figures({ count, nan, inf, zeros, absmax, sum }: Statistics) {
  return {
    absmax: absmax === null ? "–" : formatNumber(absmax),
    mean: sum === null ? "–" : formatNumber(sum / (count - nan - inf)),
    zeros: count === 0 ? "–" : formatShare(zeros / count),
  };
}
