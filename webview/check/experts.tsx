import { counted } from "../../src/protocol/format";
import { misfitGroups } from "../../src/quantize/experts";
import { TOLERABLE_DB } from "../../src/quantize/layer/advice";
import type { LayerRanking, PlanResult } from "../../src/quantize/layer/rank";
import { formatError } from "../../src/quantize/verdict";
import { HeatGrid } from "./heat-grid";

export function ExpertErrors({ tokens, results }: { tokens: number[]; results: PlanResult[] }) {
  const recipes = results.filter(({ recipe }) => recipe !== "bf16");
  const misfits = misfitGroups(tokens, 16);
  return (
    <details class="ranking" open={tokens.length <= 16}>
      <summary>Each expert's tokens, and the error in its worst matrix multiplication</summary>
      <table aria-label="Experts">
        <thead>
          <tr>
            <th scope="col">Expert</th>
            <th scope="col">Tokens</th>
            {recipes.map(({ label }) => (
              <th key={label} scope="col">
                {label}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {tokens.map((count, expert) => (
            <tr key={expert}>
              <th scope="row">{expert}</th>
              <td
                class={count === 0 || misfits.includes(expert) ? "flagged tone-warning" : undefined}
              >
                <span>{count === 0 ? "empty" : count}</span>
              </td>
              {recipes.map(({ label, experts }) => {
                const sqnrDb = experts?.[expert] ?? null;
                return (
                  <td
                    key={label}
                    class={
                      sqnrDb !== null && sqnrDb < TOLERABLE_DB ? "flagged tone-warning" : undefined
                    }
                  >
                    <span>{sqnrDb === null ? "-" : formatError({ sqnrDb })}</span>
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      </table>
    </details>
  );
}

/** A row for each expert and a column for each audited step. */
export function Routing({ routing }: Pick<LayerRanking, "routing">) {
  const experts = Math.max(...routing.map(({ tokens }) => tokens.length));
  const at = (cell: number) => {
    const { step, tokens } = routing[cell % routing.length] as (typeof routing)[number];
    const expert = Math.floor(cell / routing.length);
    return { step, expert, count: tokens[expert] ?? 0 };
  };
  const counts = Array.from({ length: experts * routing.length }, (_, cell) => at(cell).count);
  const idle = Array.from({ length: experts }, (_, expert) => expert).filter((expert) =>
    routing.every(({ tokens }) => !tokens[expert]),
  );
  return (
    <section aria-label="Tokens per expert">
      <h2>
        Tokens per expert{" "}
        <span class="muted">on {counted(routing.length, "audited step")}, padding included</span>
      </h2>
      <HeatGrid
        label="Tokens per expert over time"
        values={counts}
        columns={routing.length}
        format={String}
        across={[`step ${routing[0]?.step}`, `step ${routing.at(-1)?.step}`]}
        down={["expert 0", `expert ${experts - 1}`]}
        tipOf={(cell) =>
          `Expert ${at(cell).expert}, step ${at(cell).step}: ${counted(at(cell).count, "token")}`
        }
      />
      {idle.length > 0 && (
        <p>
          Empty on every one of these steps: {idle.length === 1 ? "expert" : "experts"}{" "}
          {idle.join(", ")}.
        </p>
      )}
    </section>
  );
}
