import { useState } from "preact/hooks";
import type { Profile } from "../../src/protocol/profile";
import { leadingProfile } from "../../src/run/profile";
import { ProfileView } from "./profile";
import { StepPicker } from "./step-picker";

/** The profiles in the exported report. */
export function ProfileSection({ profiles }: { profiles: Profile[] }) {
  const [step, setStep] = useState<number>();
  const profile = profiles.findLast((it) => it.step === step) ?? leadingProfile(profiles);
  if (!profile) return null;
  return (
    <section aria-label="Precision profile">
      <header class="profile-heading">
        <h2>Precision profile</h2>
        <StepPicker steps={profiles.map((it) => it.step)} step={profile.step} onPick={setStep} />
      </header>
      <ProfileView key={profile.seq} profile={profile} />
    </section>
  );
}
