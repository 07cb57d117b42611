import { Fragment } from "preact";
import { useMemo } from "preact/hooks";
import type { Listing, TensorEntry } from "../../src/checkpoint/checkpoint";
import { elementCount } from "../../src/numeric/tensor";
import { formatBytes } from "../../src/protocol/bytes";
import { counted, formatShare, shortDtype } from "../../src/protocol/format";

const COLOURS = ["blue", "purple", "green", "yellow", "red", "foreground"];

const colour = (rank: number) => `var(--vscode-charts-${COLOURS[rank % COLOURS.length]})`;

export function Overview({ listing }: { listing: Listing }) {
  const { name, format, size, tensors, metadata } = listing;
  const dtypes = useMemo(() => totalsByDtype(tensors), [tensors]);
  const values = dtypes.reduce((sum, total) => sum + total.values, 0);
  const bytes = dtypes.reduce((sum, total) => sum + total.bytes, 0) || 1;
  const facts = [
    format,
    counted(tensors.length, "tensor"),
    counted(values, "value"),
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
        <details>
          <summary>
            Metadata <span class="muted">{counted(metadata.length, "entry", "entries")}</span>
          </summary>
          <dl>
            {metadata.map(([key, value]) => (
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

/** The most bytes first. */
function totalsByDtype(tensors: TensorEntry[]) {
  const totals = new Map<
    string,
    { dtype: string; tensors: number; values: number; bytes: number }
  >();
  for (const { dtype, shape, bytes } of tensors) {
    const total = totals.get(dtype) ?? { dtype, tensors: 0, values: 0, bytes: 0 };
    total.tensors++;
    total.values += elementCount(shape);
    total.bytes += bytes;
    totals.set(dtype, total);
  }
  return [...totals.values()].sort((a, b) => b.bytes - a.bytes);
}
