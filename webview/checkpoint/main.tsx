import "../shared/base.css";
import "./checkpoint.css";
import { render } from "preact";
import { useEffect, useMemo, useReducer, useState } from "preact/hooks";
import type { Listing } from "../../src/checkpoint/checkpoint";
import type { FromCheckpointPage, ToCheckpointPage } from "../../src/protocol/checkpoint-page";
import { counted } from "../../src/protocol/format";
import { Button, Spinner, TextField } from "../shared/controls";
import { connectToHost } from "../shared/host";
import { Notice, ToneIcon } from "../shared/notice";
import { Tooltip } from "../shared/tooltip";
import { Overview } from "./overview";
import { INITIAL_STATE, matching, reduce, type State } from "./state";
import { TensorList } from "./tensor-list";

const host = connectToHost<ToCheckpointPage, FromCheckpointPage>();
const read = () => host.post({ type: "read" });

function CheckpointPage() {
  const [state, dispatch] = useReducer(reduce, INITIAL_STATE);
  useEffect(() => {
    const stop = host.listen(dispatch);
    read();
    return stop;
  }, []);

  const { listing, scan } = state;
  return (
    <main aria-busy={scan.phase === "scanning"}>
      {scan.phase === "failed" && (
        <Notice tone="error" role="alert" label="Failure">
          <h1>This file cannot be read</h1>
          <p>{scan.message}</p>
          <Button onClick={read}>Read Again</Button>
        </Notice>
      )}
      {!listing && scan.phase === "scanning" && <Spinner />}
      {listing && <Contents listing={listing} state={state} />}
      <Tooltip />
    </main>
  );
}

function Contents({ listing, state }: { listing: Listing; state: State }) {
  const [query, setQuery] = useState("");
  const [onlyNonFinite, setOnlyNonFinite] = useState(false);
  const among = onlyNonFinite ? state.nonFinite : undefined;
  const shown = useMemo(() => matching(listing.tensors, query, among), [listing, query, among]);
  return (
    <>
      <Overview listing={listing} />
      <div class="toolbar">
        <TextField label="Search by name or dtype" value={query} onChange={setQuery} />
        <ScanStatus state={state} />
        {state.nonFinite.length > 0 && (
          <label>
            <input
              type="checkbox"
              checked={onlyNonFinite}
              onChange={() => setOnlyNonFinite(!onlyNonFinite)}
            />
            Show only these
          </label>
        )}
        {state.scan.phase === "scanning" ? (
          <Button appearance="secondary" onClick={() => host.post({ type: "cancel" })}>
            Cancel
          </Button>
        ) : (
          <Button appearance="secondary" onClick={read}>
            Read Again
          </Button>
        )}
      </div>
      <TensorList
        // A new search starts from the top.
        key={`${onlyNonFinite} ${query}`}
        tensors={listing.tensors}
        statistics={state.statistics}
        shown={shown}
        onCheck={(tensor) => host.post({ type: "check", tensor })}
      />
    </>
  );
}

/** Calls a file clean only once every value has been read. */
function ScanStatus({ state: { scan, nonFinite, statistics } }: { state: State }) {
  const found = nonFinite.length > 0 && `NaN or Inf in ${counted(nonFinite.length, "tensor")}`;
  const coverage =
    scan.phase === "scanning"
      ? `Reading values… ${Math.floor(scan.fraction * 100)}%`
      : scan.phase !== "done" && `Stopped after ${counted(statistics.length, "tensor")}`;
  const calm = coverage ? "info" : "ok";
  return (
    <span role="status" aria-label="Scan">
      <ToneIcon tone={found ? "error" : calm} />{" "}
      {[coverage, found].filter(Boolean).join(" · ") || "No NaN or Inf"}
    </span>
  );
}

render(<CheckpointPage />, document.body);
