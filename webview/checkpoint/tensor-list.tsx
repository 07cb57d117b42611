import type { TensorEntry } from "../../src/checkpoint/checkpoint";
import type { Statistics } from "../../src/numeric/statistics";
import { formatBytes } from "../../src/protocol/bytes";
import { formatNumber, formatShape, formatShare, shortDtype } from "../../src/protocol/format";
import { describeNonFinite } from "../../src/quantize/verdict";
import { ToneIcon } from "../shared/notice";
import { useVisibleRows } from "./visible-rows";

const ROW_HEIGHT = 26;

interface TensorListProps {
  tensors: TensorEntry[];
  statistics: Statistics[];
  /** The places in `tensors` of the rows to show. */
  shown: number[];
  onCheck(tensor: string): void;
}

/** Only the rows in view exist; two spacers stand for the rest. */
export function TensorList({ tensors, statistics, shown, onCheck }: TensorListProps) {
  const { scroller, first, end } = useVisibleRows(shown.length, ROW_HEIGHT);
  return (
    <div class="list" ref={scroller} style={{ "--row-height": `${ROW_HEIGHT}px` }}>
      <table aria-label="Tensors" aria-rowcount={shown.length + 1}>
        <thead>
          <tr aria-rowindex={1}>
            <th class="name">Tensor</th>
            <th class="dtype">Dtype</th>
            <th class="shape">Shape</th>
            <th class="number medium-up">Size</th>
            <th class="number medium-up" data-tip="The largest finite magnitude.">
              Max |x|
            </th>
            <th class="number wide-only" data-tip="The mean of the finite values.">
              Mean
            </th>
            <th class="number wide-only">Zeros</th>
            <th class="non-finite">NaN, Inf</th>
            <th class="action" aria-label="Action" />
          </tr>
        </thead>
        <tbody style={{ "--above": first, "--below": shown.length - end }}>
          {shown.slice(first, end).map((place, offset) => (
            <tr key={place} aria-rowindex={first + offset + 2}>
              <Cells
                tensor={tensors[place] as TensorEntry}
                statistics={statistics[place]}
                onCheck={onCheck}
              />
            </tr>
          ))}
        </tbody>
      </table>
      {shown.length === 0 && (
        <p class="muted">
          {tensors.length === 0 ? "This file holds no tensors." : "No tensor matches the search."}
        </p>
      )}
    </div>
  );
}

interface CellsProps extends Pick<TensorListProps, "onCheck"> {
  tensor: TensorEntry;
  statistics?: Statistics;
}

function Cells({ tensor: { name, dtype, shape, bytes }, statistics, onCheck }: CellsProps) {
  const { absmax, mean, zeros } = statistics ? figures(statistics) : UNREAD;
  const nonFinite = statistics && describeNonFinite(statistics);
  return (
    <>
      <th scope="row" class="name" data-tip={name}>
        <bdi>{name}</bdi>
      </th>
      <td class="dtype">{shortDtype(dtype)}</td>
      <td class="shape" data-tip={`${formatShape(shape)}, ${formatBytes(bytes)}`}>
        {formatShape(shape)}
      </td>
      <td class="number medium-up">{formatBytes(bytes)}</td>
      <td class="number medium-up">{absmax}</td>
      <td class="number wide-only">{mean}</td>
      <td class="number wide-only">{zeros}</td>
      <td class="non-finite" data-tip={nonFinite}>
        {nonFinite ? (
          <strong>
            <ToneIcon tone="error" /> {nonFinite}
          </strong>
        ) : (
          <span class="muted">{statistics ? "none" : "…"}</span>
        )}
      </td>
      <td class="action">
        <button type="button" aria-label={`Check ${name}`} onClick={() => onCheck(name)}>
          Check
        </button>
      </td>
    </>
  );
}

const UNREAD = { absmax: "…", mean: "…", zeros: "…" };

function figures({ count, nan, inf, zeros, absmax, sum }: Statistics): typeof UNREAD {
  return {
    absmax: absmax === null ? "–" : formatNumber(absmax),
    mean: sum === null ? "–" : formatNumber(sum / (count - nan - inf)),
    zeros: count === 0 ? "–" : formatShare(zeros / count),
  };
}
