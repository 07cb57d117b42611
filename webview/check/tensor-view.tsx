import { useState } from "preact/hooks";
import type { ExponentHistogram } from "../../src/numeric/histogram";
import type { Explained } from "../../src/protocol/check-page";
import { formatNumber, formatShape, formatShare, shortDtype } from "../../src/protocol/format";
import type { RecipeResult, TensorCheck } from "../../src/quantize/check";
import type { TensorReport } from "../../src/quantize/report";
import { healthOf, nonFiniteEffects, remarksOn, verdict } from "../../src/quantize/verdict";
import { Button } from "../shared/controls";
import { Notice, type Tone } from "../shared/notice";
import { Explanation } from "./explanation";
import { host } from "./host";
import { RangeChart } from "./range-chart";
import { Ranking } from "./ranking";
import { Remarks } from "./remarks";

/** What the page knows beyond one tensor's report. */
export interface Extras {
  explained?: Explained;
  hasAllRecipes: boolean;
}

interface TensorViewProps extends Extras {
  report: TensorReport;
  tone: Tone;
  note?: string;
}

export function TensorView({ report, tone, note, ...extras }: TensorViewProps) {
  const { outcome } = report;
  return (
    <>
      <Facts report={report} />
      {note && <p class="muted">{note}</p>}
      <Notice tone={tone} role="status" label="Verdict">
        {outcome.kind === "checked" ? <Verdict check={outcome.check} /> : <p>{outcome.message}</p>}
      </Notice>
      {outcome.kind === "checked" && <Results {...outcome} {...extras} />}
    </>
  );
}

function Facts({ report: { dtype, shape, outcome } }: { report: TensorReport }) {
  const facts = [
    ["Stored as", shortDtype(dtype)],
    ["Shape", formatShape(shape)],
  ];
  if (outcome.kind === "checked") {
    const { count, zeros, absmax, absmin, nan, inf } = outcome.check.statistics;
    if (absmax) facts.push([nan + inf > 0 ? "Largest finite" : "Largest", formatNumber(absmax)]);
    if (absmin) facts.push(["Smallest non-zero", formatNumber(absmin)]);
    facts.push(["Zeros", formatShare(zeros / count)]);
  }
  return (
    <dl class="facts">
      {facts.map(([term, value]) => (
        <div key={term}>
          <dt class="muted">{term}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

function Verdict({ check }: { check: TensorCheck }) {
  const effects = nonFiniteEffects(check);
  return (
    <>
      <p class="verdict">{verdict(check).sentence}</p>
      {effects.length > 0 && (
        <>
          <p>What the real recipes do with such values:</p>
          <Remarks remarks={effects} />
        </>
      )}
    </>
  );
}

interface ResultsProps extends Extras {
  check: TensorCheck;
  histogram: ExponentHistogram;
}

function Results({ check, histogram, explained, hasAllRecipes }: ResultsProps) {
  const { results } = check;
  // By name, because each message from the extension brings new objects.
  const [name, setName] = useState(() => mostTelling(check)?.recipe);
  const selected = results.find(({ recipe }) => recipe === name);
  const select = ({ recipe }: RecipeResult) => setName(recipe);
  if (!selected) return null;
  const selection = { results, selected, select };
  return (
    <>
      <Ranking {...selection} />
      {!hasAllRecipes && (
        <div>
          <Button appearance="secondary" onClick={() => host.post({ type: "allRecipes" })}>
            Rank Every Recipe
          </Button>
        </div>
      )}
      <Remarks remarks={remarksOn(check)} />
      <Explanation tensor={check.name} result={selected} explained={explained} />
      {histogram.counts.length > 0 && <RangeChart histogram={histogram} {...selection} />}
    </>
  );
}

/** The recipe that the charts show first: stored fp8 as it is, one that overflows, or plain fp8. */
function mostTelling({ dtype, results }: TensorCheck): RecipeResult | undefined {
  return (
    results.find(({ recipe }) => dtype.startsWith("float8") && recipe === `cast:${dtype}`) ??
    results.find((result) => healthOf(result) === "overflows") ??
    results.find(({ recipe }) => recipe === "tensorwise:float8_e4m3fn") ??
    results[0]
  );
}
