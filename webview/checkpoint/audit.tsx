import { type AuditFinding, verdictOn } from "../../src/checkpoint/audit/finding";
import { ToneIcon } from "../shared/notice";

interface AuditProps {
  findings: AuditFinding[];
  note?: string;
  hasValues: boolean;
  onSelect(tensor: string): void;
}

export function Audit({ findings, note, hasValues, onSelect }: AuditProps) {
  const worst = findings[0]?.severity;
  const isBad = worst === "error" || worst === "warning";
  const verdict = hasValues || isBad ? verdictOn(findings) : "no values to audit";
  return (
    <section class="audit" aria-label="Audit">
      <ToneIcon tone={isBad ? worst : hasValues ? "ok" : "info"} />{" "}
      <strong>{verdict.replace(/^./, (first) => first.toUpperCase())}</strong>{" "}
      <span class="muted">{note}</span>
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
