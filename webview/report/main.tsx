// The exported report. It has no editor to ask, so its data is in the page.
import { render } from "preact";
import { decodeInPage } from "../../src/protocol/page";
import { joinParts } from "../../src/run/describe";
import type { FindingRef } from "../../src/run/pages";
import type { ReportPage, Target } from "../../src/run/timeline/model";
import { describeNoFindings } from "../shared/no-findings";
import "./report.css";
import { ProfileSection } from "../profile/report-section";
import { TimelinePlot } from "../timeline/timeline";

const page = decodeInPage<ReportPage>(document.getElementById("report")?.textContent ?? "");

const anchorOf = ({ process, id }: FindingRef) => `finding-${process}-${id}`;
const listed = new Set(page.findings.map(({ ref }) => anchorOf(ref)));
const opener = {
  canOpen: (target: Target) =>
    target.type === "openFinding" && listed.has(anchorOf(target.finding)),
  open(target: Target) {
    if (target.type === "openFinding") document.getElementById(anchorOf(target.finding))?.focus();
  },
};

function Cause({ cause }: { cause: NonNullable<ReportPage["cause"]> }) {
  const [severity, sentence, where, advice] =
    "finding" in cause
      ? [
          cause.finding.severity,
          cause.finding.message,
          [cause.finding.source, cause.finding.origin],
          `Fix: ${cause.finding.fix}`,
        ]
      : [
          "error",
          cause.failure.cause,
          [cause.failure.source?.label, cause.failure.title],
          `Next: ${cause.failure.advice}`,
        ];
  return (
    <section class={`cause ${severity}`} aria-label="First cause">
      <h2>{sentence}</h2>
      <p class="muted">{joinParts(where)}</p>
      <p>{advice}</p>
    </section>
  );
}

function Report(report: ReportPage) {
  const { title, progress, cause, timeline, findings, profiles, unwatched, caveats } = report;
  const noFindings = describeNoFindings({ unwatched, caveats });
  return (
    <main>
      <h1>
        {title} <span class="muted">{progress}</span>
      </h1>
      {cause && <Cause cause={cause} />}
      {unwatched && (
        <section class="unwatched" aria-label="Not watched">
          <h2>{unwatched.heading}</h2>
          {unwatched.reasons.map((reason) => (
            <p key={reason}>{reason}</p>
          ))}
        </section>
      )}
      <TimelinePlot timeline={timeline} opener={opener} />
      <section class="findings" aria-label="Findings">
        {findings.length === 0 && noFindings && <p class="muted">{noFindings}.</p>}
        {findings.map(({ ref, severity, title, origin, source, message, notes, fix }) => (
          <article key={anchorOf(ref)} id={anchorOf(ref)} tabIndex={-1}>
            <h2>
              {severity}: {title}
            </h2>
            <p class="muted">{joinParts([origin, source])}</p>
            <p>{[message, ...notes].join(" ")}</p>
            <p>Fix: {fix}</p>
          </article>
        ))}
        {caveats.map((caveat) => (
          <p key={caveat} class="muted">
            {caveat}
          </p>
        ))}
      </section>
      <ProfileSection profiles={profiles} />
    </main>
  );
}

render(<Report {...page} />, document.body.appendChild(document.createElement("div")));
