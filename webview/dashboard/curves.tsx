import type { Dashboard } from "../../src/run/dashboard";
import type { TabProps } from "../shared/run-page";
import { Tooltip } from "../shared/tooltip";
import { ChartView, chartKey, stepRange } from "./chart";
import { EventList, Legend } from "./events";
import { HeadroomView } from "./headroom";
import { undoneLines } from "./plot";
import "./curves.css";

/** The run page's Curves tab. */
export function CurvesTab({ run, content, ask }: TabProps<Dashboard>) {
  const { charts, marks, headroom } = content;
  if (charts.length === 0) {
    const why = run.running
      ? "Waiting for the first optimizer step."
      : "This run recorded no step.";
    return <p class="muted">{why}</p>;
  }
  const backdrop = { marks, steps: stepRange(charts, marks) };
  return (
    <div class="curves">
      <section class="charts" aria-label="Charts">
        {run.rank && <p class="muted">These are the curves of {run.rank}.</p>}
        {charts.map((chart) => {
          const showSteps = chart === charts.at(-1);
          const key = `${chartKey(run, chart)} ${showSteps}`;
          return <ChartView key={key} chart={chart} backdrop={backdrop} showSteps={showSteps} />;
        })}
        <Legend marks={marks} hasUndone={charts.some((chart) => undoneLines(chart).length > 0)} />
      </section>
      <EventList dashboard={content} ask={ask} />
      {headroom && <HeadroomView map={headroom} />}
      <Tooltip />
    </div>
  );
}
