import "./range-chart.css";
import type { ExponentHistogram } from "../../src/numeric/histogram";
import { counted, formatNumber, formatShare } from "../../src/protocol/format";
import type { RecipeResult } from "../../src/quantize/check";
import { CellReader } from "../shared/cell-reader";
import { Axis, decades, reachOf } from "./axis";
import type { Selection } from "./ranking";

interface RangeChartProps extends Selection {
  histogram: ExponentHistogram;
}

/** The exponent histogram above each recipe's range, on one axis. */
export function RangeChart({ histogram, results, selected, select }: RangeChartProps) {
  const axis = new Axis(histogram, results.map(reachOf));
  return (
    <figure class="chart" aria-label="Exponent histogram">
      <h2>
        Values against each range <span class="muted">select a recipe to mark its limits</span>
      </h2>
      <Histogram histogram={histogram} axis={axis} selected={selected} />
      {results.map((result) => (
        <button
          key={result.recipe}
          type="button"
          class="band lane"
          aria-label={`Range of ${result.label}`}
          aria-pressed={result === selected}
          data-tip={describeReach(result)}
          onClick={() => select(result)}
        >
          <span class="gutter">{result.label}</span>
          <Range result={result} axis={axis} />
        </button>
      ))}
      <div class="band">
        <div class="plot x-axis muted">
          {axis.ticks().map(({ label, percent }) => (
            <span key={label} style={{ left: `${percent}%` }}>
              {label}
            </span>
          ))}
          <p>Magnitude |x|, log scale, one bar per power of two</p>
        </div>
      </div>
      <figcaption class="legend">
        <Key swatch="bar">values</Key>
        <Key swatch="normal">normal: full precision</Key>
        <Key swatch="subnormal">subnormal: fewer digits</Key>
        <Key swatch="other-rows">reached by smaller groups</Key>
        <Key swatch="zone tone-warning">becomes zero</Key>
        <Key swatch="zone tone-error">too large</Key>
      </figcaption>
    </figure>
  );
}

interface HistogramProps {
  histogram: ExponentHistogram;
  axis: Axis;
  selected: RecipeResult;
}

function Histogram({ histogram: { minExponent, counts }, axis, selected }: HistogramProps) {
  const total = counts.reduce((sum, count) => sum + count, 0);
  // Logarithmic, because the one outlier that overflows must show beside a million others.
  // It starts below 1 so that a count of 1 has a height, and leaves room on top for labels.
  const tallest = Math.log10(Math.max(...counts));
  const height = (count: number) => `${(84 * (Math.log10(count) + 0.4)) / (tallest + 0.4)}%`;
  const compact = new Intl.NumberFormat("en-US", { notation: "compact" });
  const bars = counts.flatMap((count, bin) => {
    if (count === 0) return [];
    const exponent = minExponent + bin;
    const [low, high] = [2 ** exponent, 2 ** (exponent + 1)];
    const tip = `${formatNumber(low)} to ${formatNumber(high)} (exponent ${exponent})
${counted(count, "value")}, ${formatShare(count / total)} of the non-zero ones`;
    return { count, low, high, tip };
  });
  return (
    <div class="band">
      <span class="gutter y-title muted">Values per bar, log scale</span>
      <div class="plot histogram">
        <Gridlines axis={axis} />
        {decades(0, tallest, 4).map((power) => (
          <span key={power} class="y-tick muted" style={{ bottom: height(10 ** power) }}>
            <span>{compact.format(10 ** power)}</span>
          </span>
        ))}
        <Limits result={selected} axis={axis} />
        {bars.map(({ count, low, high, tip }) => (
          <span key={low} class="column" style={axis.span(low, high)} data-tip={tip}>
            <span class="bar" style={{ height: height(count) }} />
          </span>
        ))}
        <CellReader label="Bars" count={bars.length} tipOf={(bar) => bars[bar]?.tip ?? ""} />
      </div>
    </div>
  );
}

interface RangeProps {
  result: RecipeResult;
  axis: Axis;
}

/** Shades what the selected recipe cannot hold. Half the smallest value still rounds to zero. */
function Limits({ result, axis }: RangeProps) {
  const { lowest, max } = reachOf(result);
  const [floor, ceiling] = [axis.percent(lowest / 2), axis.percent(max)];
  return (
    <>
      {floor > 0 && <span class="zone below tone-warning" style={axis.span(0, lowest / 2)} />}
      {ceiling < 100 && <span class="zone above tone-error" style={axis.span(max, Infinity)} />}
      <span class="limits">
        {result.label}: zero below {formatNumber(lowest / 2)}, limit {formatNumber(max)}
      </span>
    </>
  );
}

function Range({ result, axis }: RangeProps) {
  const { lowest, minSubnormal, minNormal, max } = reachOf(result);
  const segments = [
    ["other-rows", lowest, minSubnormal],
    ["subnormal", minSubnormal, minNormal],
    ["normal", minNormal, max],
  ] as const;
  return (
    <span class="plot">
      <Gridlines axis={axis} />
      {segments
        .filter(([, low, high]) => axis.percent(low) < axis.percent(high))
        .map(([kind, low, high]) => (
          <span key={kind} class={`segment ${kind}`} style={axis.span(low, high)} />
        ))}
      {axis.percent(lowest) === 0 && <span class="goes-on left codicon codicon-chevron-left" />}
      {axis.percent(max) === 100 && <span class="goes-on right codicon codicon-chevron-right" />}
    </span>
  );
}

function describeReach(result: RecipeResult): string {
  const { label, scale } = result;
  const { lowest, minSubnormal, minNormal, max } = reachOf(result);
  const between = (low: number, high: number) => `${formatNumber(low)} to ${formatNumber(high)}`;
  const ranges = `Normal: ${between(minNormal, max)}\nSubnormal: ${between(minSubnormal, minNormal)}`;
  if (!scale) return `${label}\n${ranges}`;
  if (scale.min === scale.max) return `${label}, scale ${formatNumber(scale.min)}\n${ranges}`;
  return `${label}, scales ${between(scale.min, scale.max)}
For the group with the largest value:
${ranges}
Smaller groups reach down to ${formatNumber(lowest)}`;
}

function Gridlines({ axis }: { axis: Axis }) {
  return (
    <>
      {axis.ticks().map(({ label, percent }) => (
        <span key={label} class="gridline" style={{ left: `${percent}%` }} />
      ))}
    </>
  );
}

function Key({ swatch, children }: { swatch: string; children: string }) {
  return (
    <span class="muted">
      <span class={`swatch ${swatch}`} /> {children}
    </span>
  );
}
