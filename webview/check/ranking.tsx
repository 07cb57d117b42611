import { formatNumber, formatShare } from "../../src/protocol/format";
import type { RecipeResult } from "../../src/quantize/check";
import {
  formatBias,
  formatError,
  formatSqnr,
  healthOf,
  NOTABLE_UNDERFLOW,
} from "../../src/quantize/verdict";
import { ToneIcon } from "../shared/notice";

/** The table and the chart share one selected recipe. */
export interface Selection {
  results: RecipeResult[];
  selected: RecipeResult;
  select(result: RecipeResult): void;
}

const TONES = { fits: "ok", underflows: "warning", overflows: "error" } as const;

/** A little over what fp16, the most precise recipe here, reaches. */
const FULL_METER_DB = 80;

export function Ranking({ results, selected, select }: Selection) {
  const isPartial = results.some(({ onNonFinite }) => onNonFinite);
  return (
    <section class="ranking">
      <h2>
        Recipes{" "}
        <span class="muted">least error first{isPartial && ", on the finite values only"}</span>
      </h2>
      <table aria-label="Recipe ranking">
        <thead>
          <tr>
            <th scope="col">Recipe</th>
            <th
              scope="col"
              data-tip="Signal to quantization noise ratio. Higher is better, and 6 dB is one more bit of precision."
            >
              SQNR
            </th>
            <th scope="col" data-tip="Root-mean-square error, as a share of the values' own.">
              RMS error
            </th>
            <th scope="col" class="wide-only" data-tip="The most that any one value changes.">
              Worst error
            </th>
            <th scope="col" data-tip="The share of non-zero values that become zero.">
              Underflow
            </th>
            <th
              scope="col"
              data-tip="The share of values too large for the format. A plain cast turns them into Inf; a scaled recipe clips them."
            >
              Saturation
            </th>
            <th
              scope="col"
              class="wide-only"
              data-tip="How much the magnitudes grow or shrink in sum. Unlike noise, it does not average out."
            >
              Bias
            </th>
          </tr>
        </thead>
        <tbody>
          {results.map((result) => (
            <tr
              key={result.recipe}
              class={result === selected ? "selected" : undefined}
              data-recipe={result.recipe}
              onClick={() => select(result)}
            >
              <Cells result={result} isSelected={result === selected} />
            </tr>
          ))}
        </tbody>
      </table>
      <p class="muted">
        A tick is about range: nothing overflows, and under {formatShare(NOTABLE_UNDERFLOW)} of the
        non-zero values become zero. It sets no limit on the rounding error.
      </p>
    </section>
  );
}

function Cells({ result, isSelected }: { result: RecipeResult; isSelected: boolean }) {
  const { label, sqnrDb, worstError, underflow, saturation } = result;
  const health = healthOf(result);
  // No tick beside the very format that the missing values may have overflowed.
  const icon =
    health === "fits" && result.onNonFinite
      ? ({ tone: "info", label: "finite values fit" } as const)
      : { tone: TONES[health], label: health };
  const filled = Math.min(Math.max(sqnrDb / FULL_METER_DB, 0), 1);
  return (
    <>
      <th scope="row">
        <ToneIcon {...icon} /> {/* Its click reaches the row, which the keyboard cannot. */}
        <button type="button" class="plain" aria-current={isSelected}>
          {label}
        </button>
      </th>
      <td>
        <span class="meter wide-only">
          <span style={{ width: `${filled * 100}%` }} />
        </span>
        <span class="sqnr">{formatSqnr(result)}</span>
      </td>
      <td>{formatError(result)}</td>
      <td class="wide-only">{formatNumber(worstError)}</td>
      <td class={underflow >= NOTABLE_UNDERFLOW ? "flagged tone-warning" : undefined}>
        <span>{formatShare(underflow)}</span>
      </td>
      <td class={health === "overflows" && saturation > 0 ? "flagged tone-error" : undefined}>
        <span>{formatShare(saturation)}</span>
      </td>
      <td class="wide-only">{formatBias(result)}</td>
    </>
  );
}
