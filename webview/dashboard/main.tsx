import { render } from "preact";
import type { Dashboard } from "../../src/run/dashboard";
import type { DashboardPage } from "../../src/run/pages";
import { Button } from "../shared/controls";
import { useRunPage } from "../shared/run-page";
import { Tooltip } from "../shared/tooltip";
import { ChartView } from "./chart";
import { EventList, Legend } from "./events";
import { HeadroomView } from "./headroom";
import { undoneLines } from "./plot";
import "../shared/run-page.css";
import "./dashboard.css";

function DashboardView() {
  const [page, ask] = useRunPage<DashboardPage>();
  if (page === undefined) return null;
  if (page === null) {
    return (
      <div class="empty">
        <p>A run's loss, gradient norm and loss scale are drawn here, live or from its record.</p>
        <Button appearance="secondary" onClick={() => ask({ type: "openRunFolder" })}>
          Open Run Folder
        </Button>
      </div>
    );
  }

  const { run, dashboard } = page;
  const { charts, marks, headroom } = dashboard;
  if (charts.length === 0) {
    const why = run.running
      ? "Waiting for the first optimizer step."
      : "This run recorded no step.";
    return <p class="empty muted">{why}</p>;
  }
  const backdrop = { marks, steps: stepRange(dashboard) };
  return (
    <main>
      <section class="charts" aria-label="Charts">
        <h1>
          {run.title} <span class="muted">{run.progress}</span>
        </h1>
        {charts.map((chart) => {
          const showSteps = chart === charts.at(-1);
          const counts = [chart.lines.length, undoneLines(chart).length];
          const key = `${run.key} ${chart.metric} ${counts} ${showSteps}`;
          return <ChartView key={key} chart={chart} backdrop={backdrop} showSteps={showSteps} />;
        })}
        <Legend marks={marks} hasUndone={charts.some((chart) => undoneLines(chart).length > 0)} />
      </section>
      <EventList dashboard={dashboard} ask={ask} />
      {headroom && <HeadroomView map={headroom} />}
      <Tooltip />
    </main>
  );
}

function stepRange({ charts, marks }: Dashboard): [number, number] {
  const lines = charts.flatMap((chart) => [...chart.lines, ...undoneLines(chart)]);
  const ends = [
    ...lines.flatMap(({ steps }) => [steps[0], steps.at(-1)]),
    ...marks.flatMap(({ first, last }) => [first, last]),
  ].filter((step) => step !== undefined);
  const first = Math.min(...ends);
  return [first, Math.max(first + 1, ...ends)];
}

render(<DashboardView />, document.body);
