// The run page: a run's heading, and one tab at a time.
import { type ComponentType, render } from "preact";
import type { RunPage, Tab, TabContents } from "../../src/run/pages";
import type { Timeline } from "../../src/run/timeline/model";
import { CurvesTab } from "../dashboard/curves";
import { FindingsTab } from "../findings/findings";
import { ProfileTab } from "../profile/tab";
import { Button } from "../shared/controls";
import { type Ask, type TabProps, useRunPage } from "../shared/run-page";
import "../shared/run-page.css";
import { RunPlace } from "../shared/run-place";
import { TabList } from "../shared/tabs";
import { TimelinePlot } from "../timeline/timeline";
import "./run.css";

/** In the order in which they are shown. */
const TABS: {
  [Name in Tab]: { title: string; View: ComponentType<TabProps<TabContents[Name]>> };
} = {
  curves: { title: "Curves", View: CurvesTab },
  findings: { title: "Findings", View: FindingsTab },
  timeline: { title: "Timeline", View: TimelineTab },
  profile: { title: "Profile", View: ProfileTab },
};
const NAMES = Object.keys(TABS) as Tab[];

function RunView() {
  const [page, ask] = useRunPage<RunPage>();
  if (page === undefined) return null;
  if (page === null) {
    return (
      <div class="empty">
        <p>A run's curves, findings and timeline appear here, live or from its record.</p>
        <Button onClick={() => ask({ type: "command", command: "openRunFolder" })}>
          Open Run Folder
        </Button>
      </div>
    );
  }
  const { run, tab } = page;
  return (
    <main>
      <header>
        <h1>
          {run.title} <span class="muted">{run.progress}</span> <RunPlace run={run} />
        </h1>
        <Button
          appearance="secondary"
          onClick={() => ask({ type: "command", command: "exportReport" })}
        >
          Export Report
        </Button>
        <Button
          appearance="secondary"
          onClick={() => ask({ type: "command", command: "exportTrace" })}
        >
          Export Trace
        </Button>
      </header>
      <TabList
        label="Parts of the run"
        tabs={NAMES.map((name) => TABS[name].title)}
        selected={NAMES.indexOf(tab)}
        select={(index) => ask({ type: "openTab", tab: NAMES[index] as Tab })}
      />
      <div role="tabpanel" aria-label={TABS[tab].title}>
        <Panel key={run.key} page={page} ask={ask} />
      </div>
    </main>
  );
}

function Panel<Name extends Tab>({ page, ask }: { page: NonNullable<RunPage<Name>>; ask: Ask }) {
  const View: ComponentType<TabProps<TabContents[Name]>> = TABS[page.tab].View;
  return <View run={page.run} content={page.content} ask={ask} />;
}

function TimelineTab({ content, ask }: TabProps<Timeline>) {
  return (
    <TimelinePlot
      timeline={content}
      opener={{ canOpen: () => true, open: ask }}
      onView={(view) => ask({ type: "view", view })}
    />
  );
}

render(<RunView />, document.body);
