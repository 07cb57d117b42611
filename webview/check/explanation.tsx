import { useEffect, useState } from "preact/hooks";
import type { Explained } from "../../src/protocol/check-page";
import { formatNumber, formatShare, shortDtype } from "../../src/protocol/format";
import { decibels, type RecipeResult } from "../../src/quantize/check";
import type { Explanation as Found } from "../../src/quantize/explain";
import {
  describeCulprits,
  describePlace,
  placeOfCell,
  type Spot,
} from "../../src/quantize/heat-map";
import { describePort, type Port } from "../../src/quantize/portability";
import { formatError } from "../../src/quantize/verdict";
import { HeatGrid } from "./heat-grid";
import { host } from "./host";

const ratio = (part: number, whole: number) => (whole === 0 ? 0 : part / whole);
const formatRatio = (share: number) => formatError({ sqnrDb: decibels(1, share * share) });

const MEASURES = {
  "RMS error": { of: (it: Spot) => Math.sqrt(ratio(it.noise, it.energy)), format: formatRatio },
  "Worst error": { of: (it: Spot) => it.worstError, format: formatNumber },
  Underflow: { of: (it: Spot) => ratio(it.flushed, it.nonZero), format: formatShare },
  Saturation: { of: (it: Spot) => ratio(it.saturated, it.count), format: formatShare },
  Bias: { of: (it: Spot) => Math.abs(ratio(it.drift, it.magnitude)), format: formatRatio },
};
type Measure = keyof typeof MEASURES;

interface ExplanationProps {
  tensor: string;
  result: RecipeResult;
  explained?: Explained;
}

/** It takes another pass over the tensor, so it is asked for only when its recipe is selected. */
export function Explanation({ tensor, result, explained }: ExplanationProps) {
  const { recipe, label } = result;
  useEffect(() => host.post({ type: "explain", tensor, recipe }), [tensor, recipe]);
  const outcome =
    explained?.tensor === tensor && explained.recipe === recipe ? explained.outcome : undefined;
  const found = outcome && "explanation" in outcome ? outcome.explanation : undefined;
  return (
    <>
      <section aria-label="Where the error is" aria-busy={!outcome}>
        <h2>
          Where the error of {label} is <span class="muted">select a recipe above</span>
        </h2>
        {found ? (
          <Where found={found} result={result} />
        ) : (
          <p class="muted">{outcome && "message" in outcome ? outcome.message : "Looking…"}</p>
        )}
      </section>
      {found && found.ports.length > 0 && <Portability ports={found.ports} />}
    </>
  );
}

function Where({
  found: { heatMap, culprits, largest },
  result,
}: {
  found: Found;
  result: RecipeResult;
}) {
  const [measure, setMeasure] = useState<Measure>(
    result.sqnrDb === -Infinity ? "Saturation" : "RMS error",
  );
  const { of, format } = MEASURES[measure];
  const values = heatMap.cells.map(of);
  return (
    <>
      <div class="measures">
        {(Object.keys(MEASURES) as Measure[]).map((name) => (
          <button
            key={name}
            type="button"
            aria-pressed={name === measure}
            onClick={() => setMeasure(name)}
          >
            {name}
          </button>
        ))}
      </div>
      <HeatGrid
        label={`Heat map of ${measure}`}
        values={values}
        columns={Math.ceil(heatMap.columns / heatMap.cellColumns)}
        format={format}
        across={["channel 0", `channel ${heatMap.columns - 1}`]}
        down={["row 0", `row ${heatMap.rows - 1}`]}
        tipOf={(cell) =>
          `${describePlace(placeOfCell(heatMap, cell))}\n${measure}: ${format(values[cell] ?? 0)}`
        }
      />
      <p>
        {describeCulprits(culprits).join(" ")} The largest value, {formatNumber(largest.value)}, is
        in row {largest.row}, channel {largest.column}.
      </p>
    </>
  );
}

function Portability({ ports }: { ports: Port[] }) {
  return (
    <section aria-label="Portability">
      <h2>These bytes on other hardware</h2>
      <dl class="effects">
        {ports.map((port) => {
          const { copy, cast, convert } = describePort(port);
          return [
            <dt key="name">
              {port.hardware} <span class="muted">{shortDtype(port.format)}</span>
            </dt>,
            <dd key="effect">
              {copy} {cast} <b>To convert:</b> {convert}
            </dd>,
          ];
        })}
      </dl>
    </section>
  );
}
