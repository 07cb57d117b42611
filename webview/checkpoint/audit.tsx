import type { AuditFinding } from "../../src/checkpoint/audit/finding";
import { verdictOn } from "../../src/checkpoint/audit/verdict";
import { ToneIcon } from "../shared/notice";

interface AuditProps {
  findings: AuditFinding[];
  note?: string;
  hasValues: boolean;
  onSelect(tensor: string): void;
}

const WHY_SAFE = "Its values were read, and the audit found no damage and no missing part.";

export function Audit({ findings, note, hasValues, onSelect }: AuditProps) {
  const { tone, words } = verdictOn(findings);
  const isBad = tone === "error" || tone === "warning";
  const verdict = hasValues || isBad ? words : "no values to audit";
  return (
    <section class="audit" aria-label="Audit">
      <ToneIcon tone={hasValues || isBad ? tone : "info"} />{" "}
      <strong>{verdict.replace(/^./, (first) => first.toUpperCase())}</strong>{" "}
      <span class="muted">{note ?? (hasValues && tone === "ok" && WHY_SAFE)}</span>
      <ul>
        {findings.map(({ kind, severity, message, fix, module }) => (
          <li key={`${kind} ${message}`}>
            <ToneIcon tone={severity} label={severity} /> {message} <span class="muted">{fix}</span>{" "}
            {module !== undefined && hasValues && (
              <button type="button" class="link" onClick={() => onSelect(module)}>
                Show
              </button>
            )}
          </li>
        ))}
      </ul>
    </section>
  );
}
