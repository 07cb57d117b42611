import { useState } from "preact/hooks";
import type { Profile } from "../../src/protocol/profile";
import { leadingProfile } from "../../src/run/profile";
import { ProfileView } from "./profile";
import { StepPicker } from "./step-picker";

/** The profiles in the exported report. */
export function ProfileSection({ profiles }: { profiles: Profile[] }) {
  const [picked, pick] = useState<number>();
  const profile = profiles[picked ?? -1] ?? leadingProfile(profiles);
  // They may come from several processes, whose events are numbered apart.
  const choices = profiles.map(({ step }, index) => ({ seq: index, step }));
  if (!profile) return null;
  return (
    <section aria-label="Precision profile">
      <header class="profile-heading">
        <h2>Precision profile</h2>
        <StepPicker choices={choices} seq={profiles.indexOf(profile)} onPick={pick} />
      </header>
      <ProfileView key={profile.seq} profile={profile} />
    </section>
  );
}
