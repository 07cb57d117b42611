import type { PageCommand } from "../../src/run/pages";
import { Button } from "../shared/controls";
import { Link } from "../shared/link";
import { ToneIcon } from "../shared/notice";
import type { Ask } from "../shared/run-page";

/** The overview while there is no run to show. */
export function Welcome({ unreadable, ask }: { unreadable: string[]; ask: Ask }) {
  const run = (command: PageCommand) => () => ask({ type: "command", command });
  return (
    <div class="empty">
      {unreadable.map((message) => (
        <p key={message} class="entry">
          <ToneIcon tone="warning" label="warning" />
          <span>{message}</span>
        </p>
      ))}
      <p>
        When a value goes wrong in training, its origin and a fix appear here. Your script needs no
        edits.
      </p>
      <Button onClick={run("launch")}>Debug Training Script</Button>
      <p>
        New here? <Link onClick={run("runExample")}>Run the example</Link>, or{" "}
        <Link onClick={run("openManual")}>read the manual</Link>.
      </p>
      <p>
        To start it yourself, open a new terminal here and run:
        <br />
        <code>python -m ulpscope train.py</code>
      </p>
      <p>
        For other terminals and for job scripts,{" "}
        <Link onClick={run("installProbe")}>install the probe</Link>.
      </p>
      <p>
        For a run from elsewhere, <Link onClick={run("openRunFolder")}>open its folder</Link> or{" "}
        <Link onClick={run("attachByAddress")}>attach by address</Link>.
      </p>
    </div>
  );
}
