import { render } from "preact";
import type { OverviewPage } from "../../src/run/pages";
import { useRunPage } from "../shared/run-page";
import "../shared/run-page.css";
import { OverviewOfRun } from "./overview";
import { Welcome } from "./welcome";
import "./overview.css";

function OverviewView() {
  const [page, ask] = useRunPage<OverviewPage>();
  if (page === undefined) return null;
  return "run" in page ? <OverviewOfRun page={page} ask={ask} /> : <Welcome {...page} ask={ask} />;
}

render(<OverviewView />, document.body);
