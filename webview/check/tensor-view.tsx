import { Fragment } from "preact";
import { useState } from "preact/hooks";
import type { ExponentHistogram } from "../../src/numeric/histogram";
import { formatNumber, formatShape, formatShare, shortDtype } from "../../src/protocol/format";
import type { RecipeResult, TensorCheck } from "../../src/quantize/check";
import type { TensorReport } from "../../src/quantize/report";
import { healthOf, nonFiniteEffects, verdict } from "../../src/quantize/verdict";
import { Notice, type Tone } from "../shared/notice";
import { RangeChart } from "./range-chart";
import { Ranking } from "./ranking";

interface TensorViewProps {
  report: TensorReport;
  tone: Tone;
  note?: string;
}

export function TensorView({ report, tone, note }: TensorViewProps) {
  const { outcome } = report;
  return (
    <>
      <Facts report={report} />
      {note && <p class="muted">{note}</p>}
      <Notice tone={tone} role="status" label="Verdict">
        {outcome.kind === "checked" ? <Verdict check={outcome.check} /> : <p>{outcome.message}</p>}
      </Notice>
      {outcome.kind === "checked" && <Results {...outcome} />}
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
          <dl class="effects">
            {effects.map(({ recipes, effect }) => (
              <Fragment key={effect}>
                <dt>{recipes}</dt>
                <dd>{effect}</dd>
              </Fragment>
            ))}
          </dl>
        </>
      )}
    </>
  );
}

function Results({ check, histogram }: { check: TensorCheck; histogram: ExponentHistogram }) {
  const { results } = check;
  const [selected, select] = useState(() => mostTelling(results));
  if (!selected) return null;
  const selection = { results, selected, select };
  return (
    <>
      <Ranking {...selection} />
      {histogram.counts.length > 0 && <RangeChart histogram={histogram} {...selection} />}
    </>
  );
}

/** The recipe whose limits the chart marks first: one that overflows, else the most lossy. */
function mostTelling(results: RecipeResult[]): RecipeResult | undefined {
  return (
    results.find((result) => healthOf(result) === "overflows") ??
    results.toSorted((a, b) => b.underflow - a.underflow || a.sqnrDb - b.sqnrDb)[0]
  );
}
