import { render } from "preact";
import type { TimelinePage } from "../../src/run/pages";
import { Button } from "../shared/controls";
import { useRunPage } from "../shared/run-page";
import "../shared/run-page.css";
import { TimelinePlot } from "./timeline";

function TimelineView() {
  const [page, ask] = useRunPage<TimelinePage>();
  if (page === undefined) return null;
  if (page === null) {
    return (
      <div class="empty">
        <p>What failed in a job, how it recovered and what that cost is drawn here.</p>
        <Button appearance="secondary" onClick={() => ask({ type: "openRunFolder" })}>
          Open Run Folder
        </Button>
      </div>
    );
  }
  const { run, timeline } = page;
  return (
    <main>
      <header>
        <h1>
          {run.title} <span class="muted">{run.progress}</span>
        </h1>
        <Button appearance="secondary" onClick={() => ask({ type: "exportReport" })}>
          Export Report
        </Button>
        <Button appearance="secondary" onClick={() => ask({ type: "exportTrace" })}>
          Export Trace
        </Button>
      </header>
      <TimelinePlot
        key={run.key}
        timeline={timeline}
        opener={{ canOpen: () => true, open: ask }}
        onView={(view) => ask({ type: "view", view })}
      />
    </main>
  );
}

render(<TimelineView />, document.body);
