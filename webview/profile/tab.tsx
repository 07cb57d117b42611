import type { ProfileContent, ProfileRequest } from "../../src/run/pages";
import { Button } from "../shared/controls";
import type { TabProps } from "../shared/run-page";
import { ProfileView } from "./profile";
import { StepPicker } from "./step-picker";

const WORKING: Record<string, string> = {
  waiting: "Waiting for the trainer…",
  recording: "Recording a step…",
  running: "Running the step again in fp32…",
};

export function ProfileTab({ content, ask }: TabProps<ProfileContent>) {
  const { choices, profile, isLive, stoppedAt, pending } = content;
  const post = (request: ProfileRequest) => ask({ type: "profile", request });
  const work = pending && WORKING[pending.state];
  return (
    <>
      <div class="profile-controls">
        {profile && (
          <StepPicker
            choices={choices}
            seq={profile.seq}
            onPick={(seq) => post({ action: "show", seq })}
          />
        )}
        {stoppedAt !== undefined && !work && (
          <Button onClick={() => post({ action: "stopped" })}>Profile Step {stoppedAt}</Button>
        )}
        {isLive && !work && (
          <Button
            appearance={stoppedAt === undefined ? undefined : "secondary"}
            onClick={() => post({ action: "next" })}
          >
            Profile the Next Step
          </Button>
        )}
        {work && (
          <span role="status">
            {work} <progress value={pending.done ?? 0} />{" "}
            <Button onClick={() => post({ action: "cancel" })}>Cancel</Button>
          </span>
        )}
      </div>
      {pending?.message && <p role="alert">{pending.message}</p>}
      {profile && (
        <ProfileView
          key={profile.seq}
          profile={profile}
          onOpen={({ file, line }) => post({ action: "open", file, line })}
          onKeep={({ file, line }) => post({ action: "keep", file, line })}
        />
      )}
      {!profile && !pending && (
        <p class="muted">
          This run has no profile. To record one, run the script with <code>--profile-at STEP</code>
          , or use Profile Precision while it trains.
        </p>
      )}
    </>
  );
}
