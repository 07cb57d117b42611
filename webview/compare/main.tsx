import "../shared/base.css";
import "./compare.css";
import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Verdict } from "../../src/run/compare/compare";
import { describeComparison, describeOnset, describeSpan } from "../../src/run/compare/describe";
import type { ComparedRuns, FromComparePage, ToComparePage } from "../../src/run/compare/page";
import type { Difference } from "../../src/run/compare/settings";
import { ChartView, stepRange } from "../dashboard/chart";
import { lineColor, lineDash } from "../dashboard/plot";
import { Stroke } from "../dashboard/stroke";
import { Button, Spinner } from "../shared/controls";
import { connectToHost } from "../shared/host";
import { Notice, type Tone } from "../shared/notice";

const host = connectToHost<ToComparePage, FromComparePage>();

const TONES: Record<Verdict, Tone> = {
  identical: "ok",
  "identical-where-compared": "info",
  "within-rounding": "info",
  diverged: "warning",
  "different-models": "warning",
  "not-compared": "warning",
};

function ComparePage() {
  const [state, setState] = useState<ToComparePage>();
  useEffect(() => {
    const stop = host.listen(setState);
    host.post({ type: "ready" });
    return stop;
  }, []);
  if (!state) return null;
  return (
    <main aria-busy={state.phase === "reading"}>
      <header>
        <h1>Compare Runs</h1>
        <Button appearance="secondary" onClick={() => host.post({ type: "swap" })}>
          Swap A and B
        </Button>
        <Button appearance="secondary" onClick={() => host.post({ type: "again" })}>
          Compare Again
        </Button>
      </header>
      {state.phase === "reading" && (
        <div class="working" role="status" aria-label="Progress">
          <Spinner /> Reading the records…
        </div>
      )}
      {state.phase === "failed" && (
        <Notice tone="error" role="alert" label="Failure">
          <p>{state.message}</p>
        </Notice>
      )}
      {state.phase === "done" && <Result {...state} />}
    </main>
  );
}

function Result({ comparison, charts, marks }: ComparedRuns) {
  const { headline, findings, caveats } = describeComparison(comparison);
  const backdrop = { marks, steps: stepRange(charts, marks) };
  return (
    <>
      <ul class="runs" aria-label="Runs">
        {[comparison.a, comparison.b].map((run, index) => (
          <li key={index}>
            <Stroke color={lineColor(index)} dash={lineDash(index)} /> <b>{"AB"[index]}</b>{" "}
            {run.title} <span class="muted">{describeSpan(run)}</span>
          </li>
        ))}
      </ul>
      <Notice tone={TONES[comparison.verdict]} role="status" label="Verdict">
        <p class="verdict">{headline}</p>
        {[...findings, ...caveats].map((sentence, index) => (
          <p key={sentence} class={index < findings.length ? undefined : "muted"}>
            {sentence}
          </p>
        ))}
      </Notice>
      {charts.length > 0 && (
        <section class="charts" aria-label="Charts">
          {charts.map((chart) => (
            <ChartView
              key={chart.title}
              chart={chart}
              backdrop={backdrop}
              showSteps={chart === charts.at(-1)}
            />
          ))}
          {marks.length > 0 && <p class="muted">▼ marks the first step that differs.</p>}
        </section>
      )}
      <Differences differences={comparison.differences} />
    </>
  );
}

function Differences({ differences }: { differences: Difference[] }) {
  if (differences.length === 0) {
    return <p>Nothing differs in the versions, dtypes, flags and source that both recorded.</p>;
  }
  return (
    <table aria-label="What differs">
      <thead>
        <tr>
          {["What differs", "A", "B", "From"].map((title) => (
            <th key={title} scope="col">
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {differences.map((it, index) => (
          <tr key={index}>
            <th scope="row">
              <span class="muted">{it.kind}:</span> {it.name}
            </th>
            <td>{it.a}</td>
            <td>{it.b}</td>
            <td>{describeOnset(it)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

render(<ComparePage />, document.body);
