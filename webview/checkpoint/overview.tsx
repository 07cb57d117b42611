import { Fragment } from "preact";
import { useState } from "preact/hooks";
import type { Header } from "../../src/checkpoint/checkpoint";
import { formatBytes } from "../../src/protocol/bytes";
import { counted, formatShare, shortDtype } from "../../src/protocol/format";
import type { DtypeTotal } from "./state";

const COLOURS = ["blue", "purple", "green", "yellow", "red", "foreground"];

const colour = (rank: number) => `var(--vscode-charts-${COLOURS[rank % COLOURS.length]})`;

export function Overview({ header, dtypes: totals }: { header: Header; dtypes: DtypeTotal[] }) {
  const { name, format, size, count, step, metadata } = header;
  const [showsMetadata, setShowsMetadata] = useState(false);
  // The tensors come in batches, and Cancel may stop them. A total of some would be wrong.
  const isListed = totals.reduce((sum, total) => sum + total.tensors, 0) === count;
  const dtypes = (isListed ? totals : []).toSorted((a, b) => b.bytes - a.bytes);
  const values = dtypes.reduce((sum, total) => sum + total.values, 0);
  const bytes = dtypes.reduce((sum, total) => sum + total.bytes, 0) || 1;
  const facts = [
    format,
    ...(step === undefined ? [] : [`step ${step}`]),
    counted(count, "tensor"),
    ...(isListed ? [counted(values, "value")] : []),
    formatBytes(size),
  ];
  return (
    <>
      <header>
        <h1>{name}</h1>
        <span class="muted">{facts.join(" · ")}</span>
      </header>
      <div class="shares">
        {dtypes.map((total, rank) => (
          <span
            key={total.dtype}
            style={{ flexGrow: (100 * total.bytes) / bytes, background: colour(rank) }}
            data-tip={`${total.dtype}: ${counted(total.tensors, "tensor")}, ${formatBytes(total.bytes)}`}
          />
        ))}
      </div>
      <ul class="dtypes" aria-label="Bytes by dtype">
        {dtypes.map((total, rank) => (
          <li key={total.dtype}>
            <span class="swatch" style={{ background: colour(rank) }} /> {shortDtype(total.dtype)}{" "}
            <span class="muted">
              {formatBytes(total.bytes)} ({formatShare(total.bytes / bytes)})
            </span>
          </li>
        ))}
      </ul>
      {metadata.length > 0 && (
        <details onToggle={(event) => setShowsMetadata(event.currentTarget.open)}>
          <summary>
            Metadata <span class="muted">{counted(metadata.length, "entry", "entries")}</span>
          </summary>
          <dl>
            {showsMetadata &&
              metadata.map(([key, value]) => (
                <Fragment key={key}>
                  <dt class="muted">{key}</dt>
                  <dd>{value}</dd>
                </Fragment>
              ))}
          </dl>
        </details>
      )}
    </>
  );
}
