import type { ComponentChildren } from "preact";
import "./notice.css";

export type Tone = "ok" | "info" | "warning" | "error";

const ICONS: Record<Tone, string> = {
  ok: "pass",
  info: "info",
  warning: "warning",
  error: "error",
};

/** Each tone has a shape of its own, so that colour is never the only signal. */
export function ToneIcon({ tone, label }: { tone: Tone; label?: string }) {
  const className = `codicon codicon-${ICONS[tone]} tone-${tone}`;
  return label ? (
    <span class={className} role="img" aria-label={label} />
  ) : (
    <span class={className} aria-hidden="true" />
  );
}

interface NoticeProps {
  tone: Tone;
  role: "status" | "alert";
  label: string;
  children: ComponentChildren;
}

export function Notice({ tone, role, label, children }: NoticeProps) {
  return (
    <section class={`notice tone-${tone}`} role={role} aria-label={label}>
      <ToneIcon tone={tone} />
      <div class="notice-body">{children}</div>
    </section>
  );
}
