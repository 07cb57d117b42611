import { render } from "preact";
import type { FromProfilePage, ToProfilePage } from "../../src/protocol/profile";
import "../shared/base.css";
import { Button } from "../shared/controls";
import { connectToHost } from "../shared/host";
import { ProfileView } from "./profile";
import { StepPicker } from "./step-picker";

const host = connectToHost<ToProfilePage, FromProfilePage>();

const WORKING: Record<string, string> = {
  waiting: "Waiting for the next step…",
  recording: "Recording a step…",
  running: "Running the step again in fp32…",
};

function ProfilePage({ title, steps, profile, isLive, pending }: ToProfilePage) {
  const work = pending && WORKING[pending.state];
  return (
    <main>
      <header class="profile-heading">
        <h1>
          Precision profile <span class="muted">{title}</span>
        </h1>
        {profile && (
          <StepPicker
            steps={steps}
            step={profile.step}
            onPick={(step) => host.post({ type: "show", step })}
          />
        )}
        {isLive && !work && (
          <Button onClick={() => host.post({ type: "profile" })}>Profile the Next Step</Button>
        )}
      </header>
      {work && (
        <p role="status">
          {work} <progress value={pending.done ?? 0} />{" "}
          <Button onClick={() => host.post({ type: "cancel" })}>Cancel</Button>
        </p>
      )}
      {pending?.message && <p role="alert">{pending.message}</p>}
      {profile && (
        <ProfileView
          key={profile.seq}
          profile={profile}
          onOpen={({ file, line }) => host.post({ type: "open", file, line })}
          onKeep={({ file, line }) => host.post({ type: "keep", file, line })}
        />
      )}
      {!profile && !pending && (
        <p class="muted">
          This run has no profile. To record one, run the script with <code>--profile-at STEP</code>
          , or use Profile Precision while it trains.
        </p>
      )}
    </main>
  );
}

const root = document.body.appendChild(document.createElement("div"));
host.listen((page) => render(<ProfilePage {...page} />, root));
host.post({ type: "ready" });
