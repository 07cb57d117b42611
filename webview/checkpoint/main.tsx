import "../shared/base.css";
import "./checkpoint.css";
import "./details.css";
import { render } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { Header } from "../../src/checkpoint/checkpoint";
import type { FromCheckpointPage, ToCheckpointPage } from "../../src/protocol/checkpoint-page";
import { counted } from "../../src/protocol/format";
import { Button, Spinner, TextField } from "../shared/controls";
import { connectToHost } from "../shared/host";
import { Notice, ToneIcon } from "../shared/notice";
import { Tooltip } from "../shared/tooltip";
import { Audit } from "./audit";
import { ComparisonView } from "./comparison";
import { Details } from "./details";
import { Overview } from "./overview";
import { State } from "./state";
import { TensorList } from "./tensor-list";

const host = connectToHost<ToCheckpointPage, FromCheckpointPage>();
const read = () => host.post({ type: "read" });

let isDrawDue = false;
const state = new State(host.post, () => {
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
});

function draw(): void {
  isDrawDue = false;
  render(<CheckpointPage />, document.body);
}

function CheckpointPage() {
  const { header, scan, comparison } = state;
  if (comparison) {
    return (
      <main aria-busy={comparison.diff.phase === "running"}>
        <ComparisonView
          comparison={comparison}
          onSwap={() => host.post({ type: "swap" })}
          onClose={() => state.stopComparing()}
        />
        <Tooltip />
      </main>
    );
  }
  return (
    <main aria-busy={scan.phase === "running"}>
      {scan.phase === "failed" && (
        <Notice tone="error" role="alert" label="Failure">
          <h1>This checkpoint cannot be read</h1>
          <p>{scan.message}</p>
          <Button onClick={read}>Read Again</Button>
        </Notice>
      )}
      {scan.phase === "writing" && (
        <Notice tone="info" role="status" label="Being written">
          <h1>This checkpoint is still being written</h1>
          <p>It will be read as soon as it is complete.</p>
          <p class="muted">{scan.message}</p>
        </Notice>
      )}
      {scan.phase === "gone" && (
        <Notice tone="warning" role="status" label="Gone">
          <h1>This checkpoint is gone</h1>
          <p>It was deleted, or moved to where it was not found.</p>
        </Notice>
      )}
      {!header && scan.phase === "running" && (
        <div class="opening" role="status">
          <Spinner /> Reading the list of tensors…
        </div>
      )}
      {header && scan.phase !== "writing" && scan.phase !== "gone" && <Contents header={header} />}
      <Tooltip />
    </main>
  );
}

function Contents({ header }: { header: Header }) {
  const { tree, scan, selection } = state;
  const [query, setQuery] = useState("");
  const [wantsNonFinite, setWantsNonFinite] = useState(false);
  const { nonFinite } = tree.root;
  const onlyNonFinite = wantsNonFinite && nonFinite > 0;
  const rows = useMemo(
    () => (query.trim() || onlyNonFinite ? tree.search(query, onlyNonFinite) : tree.rows()),
    [tree, tree.revision, query, onlyNonFinite && nonFinite],
  );
  const selected = useMemo(
    () => selection && tree.find(selection.name),
    [tree, tree.leaves.length, selection],
  );
  const secondary = (label: string, onClick: () => void) => (
    <Button appearance="secondary" onClick={onClick}>
      {label}
    </Button>
  );
  return (
    <>
      <Overview header={header} dtypes={[...state.dtypes.values()]} />
      {scan.phase === "done" && !scan.isLoneTensor && (
        <Audit
          {...scan}
          hasValues={tree.root.read > 0}
          onSelect={(name) => state.select(name, true)}
        />
      )}
      <div class="toolbar">
        <TextField label="Search by name or dtype" value={query} onChange={setQuery} />
        <ScanStatus />
        {nonFinite > 0 && (
          <>
            <label>
              <input
                type="checkbox"
                checked={onlyNonFinite}
                onChange={() => setWantsNonFinite(!onlyNonFinite)}
              />
              Show only these
            </label>
            <button type="button" class="link" onClick={() => state.goToFirstNonFinite()}>
              Go to the first
            </button>
          </>
        )}
        <span class="buttons">
          {secondary("Compare…", () => host.post({ type: "compare" }))}
          {tree.root.read > 0 &&
            secondary("Check All in fp8", () => host.post({ type: "checkAll" }))}
          {scan.phase === "running"
            ? secondary("Cancel", () => host.post({ type: "cancel" }))
            : secondary("Read Again", read)}
        </span>
      </div>
      {/* A new search starts from the top. */}
      <TensorList key={`${onlyNonFinite} ${query}`} state={state} rows={rows} selected={selected} />
      {selection && selected && <Details state={state} selection={selection} leaf={selected} />}
    </>
  );
}

/** Calls a checkpoint clean only once every value has been read. */
function ScanStatus() {
  const { scan, tree } = state;
  const { nonFinite, read: measured, tensors } = tree.root;
  const found = nonFinite > 0 && `NaN or Inf in ${counted(nonFinite, "tensor")}`;
  const coverage =
    scan.phase === "running"
      ? `Reading values… ${Math.floor(scan.fraction * 100)}%`
      : scan.phase !== "done"
        ? `Stopped after ${counted(measured, "tensor")}`
        : measured < tensors && `No values for ${counted(tensors - measured, "tensor")}`;
  const calm = coverage ? "info" : "ok";
  return (
    <span role="status" aria-label="Scan">
      <ToneIcon tone={found ? "error" : calm} />{" "}
      {[coverage, found].filter(Boolean).join(" · ") || "No NaN or Inf"}
    </span>
  );
}

host.listen((message) => state.receive(message));
draw();
read();
