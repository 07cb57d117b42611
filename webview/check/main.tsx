import "../shared/base.css";
import "./check.css";
import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { ToCheckPage } from "../../src/protocol/check-page";
import { Button, Spinner } from "../shared/controls";
import { Notice } from "../shared/notice";
import { Tooltip } from "../shared/tooltip";
import { host } from "./host";
import { Tensors } from "./tensors";

function CheckPage() {
  const [state, setState] = useState<ToCheckPage>();
  useEffect(() => {
    const stop = host.listen(setState);
    host.post({ type: "ready" });
    return stop;
  }, []);
  if (!state) return null;

  const isWorking = state.phase === "waiting" || state.phase === "checking";
  return (
    <main aria-busy={isWorking}>
      <header>
        <h1>{state.title}</h1>
        {state.phase === "done" && state.step && <span class="muted">at step {state.step}</span>}
        <Button
          appearance="secondary"
          onClick={() => host.post({ type: isWorking ? "cancel" : "again" })}
        >
          {isWorking ? "Cancel" : "Check Again"}
        </Button>
      </header>
      <Body state={state} />
      <Tooltip />
    </main>
  );
}

function Body({ state }: { state: ToCheckPage }) {
  switch (state.phase) {
    case "waiting":
      return (
        <div class="working" role="status" aria-label="Progress">
          <Spinner />
          <p>Waiting for the trainer to send this layer's tensors…</p>
          <p class="muted">A running job sends them at its next step.</p>
        </div>
      );
    case "checking":
      return (
        <div class="working" role="status" aria-label="Progress">
          <Spinner />
          <p>Rounding every value in each format… {Math.floor(state.fraction * 100)}%</p>
        </div>
      );
    case "cancelled":
      return (
        <Notice tone="info" role="status" label="Cancelled">
          <p>The check was cancelled.</p>
        </Notice>
      );
    case "outdated":
      return (
        <Notice tone="warning" role="status" label="Out of date">
          <p>{state.message}</p>
        </Notice>
      );
    case "failed":
      return (
        <Notice tone="error" role="alert" label="Failure">
          <p>{state.message}</p>
        </Notice>
      );
    case "done":
      return <Tensors {...state} explained={state.explained} />;
  }
}

render(<CheckPage />, document.body);
