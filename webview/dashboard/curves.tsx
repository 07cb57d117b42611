import type { Dashboard } from "../../src/run/dashboard";
import type { TabProps } from "../shared/run-page";
import { Tooltip } from "../shared/tooltip";
import { ChartView, chartKey, stepRange } from "./chart";
import { EventList, Legend } from "./events";
import { HeadroomView } from "./headroom";
import { undoneLines } from "./plot";
import { SharesView } from "./shares";
import "./curves.css";

/** The run page's Curves tab. */
export function CurvesTab({ run, content, ask }: TabProps<Dashboard>) {
  const { charts, marks, spikes, shares, headroom } = content;
  if (charts.length === 0) {
    const why = run.running
      ? "Waiting for the first optimizer step."
      : "This run recorded no step.";
    return <p class="muted">{why}</p>;
  }
  const backdrop = { marks, steps: stepRange(charts, marks) };
  const links = spikes.map(({ step, finding }) => ({
    step,
    open: () => ask({ type: "openFinding", finding }),
  }));
  return (
    <div class="curves" style={{ "--charts": charts.length }}>
      <section class="charts" aria-label="Charts">
        {run.rank && <p class="muted">These are the curves of {run.rank}.</p>}
        {charts.map((chart) => {
          const showSteps = chart === charts.at(-1);
          const key = `${chartKey(run, chart)} ${showSteps}`;
          return (
            <ChartView
              key={key}
              chart={chart}
              backdrop={backdrop}
              showSteps={showSteps}
              links={links}
            />
          );
        })}
        <Legend marks={marks} hasUndone={charts.some((chart) => undoneLines(chart).length > 0)} />
      </section>
      <EventList dashboard={content} ask={ask} />
      {shares.map(({ title, map }) => (
        <SharesView key={title} title={title} map={map} />
      ))}
      {headroom && <HeadroomView map={headroom} />}
      <Tooltip />
    </div>
  );
}
