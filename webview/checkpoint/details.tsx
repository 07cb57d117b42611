import { formatShape, shortDtype } from "../../src/protocol/format";
import { HeatMap, Histogram } from "./charts";
import type { Selection, State } from "./state";
import type { Leaf } from "./tree";
import { ValueGrid } from "./value-grid";

export function Details({
  state,
  selection,
  leaf: { tensor },
}: {
  state: State;
  selection: Selection;
  leaf: Leaf;
}) {
  const { picture, cells, index } = selection;
  const goTo = (to: number) => state.pick(to);
  const jump = (label: string, to: number) =>
    to >= 0 && (
      <button type="button" class="link" onClick={() => goTo(to)}>
        {label}
      </button>
    );
  const facts = [
    `${shortDtype(tensor.dtype)} ${formatShape(tensor.shape)}`,
    tensor.scales && `real values: stored ${tensor.scales}`,
    tensor.parameter && `of ${tensor.parameter}`,
    tensor.where,
  ];
  return (
    <section class="details" aria-label="Tensor">
      <header>
        <h2>{tensor.name}</h2>
        <span class="muted">{facts.filter(Boolean).join(" · ")}</span>
        {picture.phase === "done" && jump("First NaN", picture.firstNan)}
        {picture.phase === "done" && jump("First Inf", picture.firstInf)}
        <button
          type="button"
          class="link close codicon codicon-close"
          aria-label="Close"
          onClick={() => state.deselect()}
        />
      </header>
      {tensor.absent ? (
        <p>It has no values here, because {tensor.absent}.</p>
      ) : (
        <div class="pictures">
          {picture.phase === "running" && (
            <p class="wide muted">Reading… {Math.floor(picture.fraction * 100)}%</p>
          )}
          {picture.phase === "failed" && <p class="wide">{picture.message}</p>}
          {picture.phase === "done" && (
            <>
              <Histogram {...picture.histogram} />
              <HeatMap picture={picture} onPick={goTo} />
            </>
          )}
          {cells && (
            <ValueGrid
              cells={cells}
              index={index}
              isScaled={Boolean(tensor.scales)}
              onPick={goTo}
            />
          )}
        </div>
      )}
    </section>
  );
}
