import "../shared/base.css";
import "../check/check.css";
import "./layers.css";
import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { FromModelPage, ToModelPage } from "../../src/protocol/check-page";
import { counted } from "../../src/protocol/format";
import { conclusionOf, configurationOf } from "../../src/quantize/model/table";
import { Configuration } from "../check/configuration";
import { Button } from "../shared/controls";
import { connectToHost } from "../shared/host";
import { Notice } from "../shared/notice";
import { LayerTable } from "./layer-table";
import { QuestionForm } from "./question";

const host = connectToHost<ToModelPage, FromModelPage>();

function ModelPage() {
  const [state, setState] = useState<ToModelPage>();
  useEffect(() => {
    const stop = host.listen(setState);
    host.post({ type: "ready" });
    return stop;
  }, []);
  if (!state) return null;

  const { title, table, progress } = state;
  const isWorking = progress.phase === "checking";
  const isDone = progress.phase === "done";
  const configuration = isDone && configurationOf(table);
  return (
    <main aria-busy={isWorking}>
      <header>
        <h1>All layers of {title}</h1>
        <div class="actions">
          {/* The code itself is below a table that may run to hundreds of rows. */}
          {configuration && (
            <Button onClick={() => host.post({ type: "copy", text: configuration })}>
              Copy torchao Code
            </Button>
          )}
          <Button
            appearance="secondary"
            disabled={!isDone}
            onClick={() => host.post({ type: "export", format: "json" })}
          >
            Export JSON
          </Button>
          <Button
            appearance="secondary"
            disabled={!isDone}
            onClick={() => host.post({ type: "export", format: "markdown" })}
          >
            Export Markdown
          </Button>
          <Button
            appearance="secondary"
            onClick={() => host.post({ type: isWorking ? "cancel" : "again" })}
          >
            {isWorking ? "Cancel" : "Check Again"}
          </Button>
        </div>
      </header>
      {table.basis === "products" && (
        <QuestionForm
          question={state.question}
          ask={(question) => host.post({ type: "ask", question })}
        />
      )}
      <Status {...state} />
      {table.rows.length > 0 && (
        <LayerTable table={table} open={(name) => host.post({ type: "open", name })} />
      )}
      {configuration && (
        <Configuration code={configuration} copy={(text) => host.post({ type: "copy", text })} />
      )}
    </main>
  );
}

function Status({ table, progress }: ToModelPage) {
  const soFar = counted(table.rows.length, "layer");
  switch (progress.phase) {
    case "checking":
      return (
        <p role="status">
          <progress value={progress.fraction} aria-label="Progress" /> Checked {soFar},{" "}
          {Math.floor(progress.fraction * 100)}% of the work.
          {table.basis === "products" &&
            " Training waits while the step is replayed for each layer, and the decisions are not final."}
        </p>
      );
    case "cancelled":
      return (
        <Notice tone="info" role="status" label="Cancelled">
          <p>Cancelled after {soFar}.</p>
        </Notice>
      );
    case "outdated":
      return (
        <Notice tone="warning" role="status" label="Out of date">
          <p>{progress.message}</p>
        </Notice>
      );
    case "failed":
      return (
        <Notice tone="error" role="alert" label="Failure">
          <p>{progress.message}</p>
        </Notice>
      );
    case "done": {
      const isMeasured = table.effects && !table.effects.failure;
      const converts = table.rows.every(({ decision }) => decision === "convert");
      const tone = table.effects?.failure ? "warning" : isMeasured && converts ? "ok" : "info";
      return (
        <Notice tone={tone} role="status" label="Verdict">
          <p class="verdict">{conclusionOf(table)}</p>
        </Notice>
      );
    }
  }
}

render(<ModelPage />, document.body);
