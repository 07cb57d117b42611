import type { IncidentCard, Link, Window } from "../../src/run/timeline/model";
import type { Opener } from "./lanes";

interface IncidentsProps {
  incidents: IncidentCard[];
  opener: Opener;
  zoomTo(window: Window): void;
}

export function IncidentList({ incidents, opener, zoomTo }: IncidentsProps) {
  const linkTo = (link: Link | undefined) => {
    if (!link) return null;
    const { label, target } = link;
    if (!opener.canOpen(target)) {
      return target.type === "openLine" && <span class="muted"> {label}</span>;
    }
    return (
      <button type="button" class="link" onClick={() => opener.open(target)}>
        {label}
      </button>
    );
  };
  return (
    <section class="incidents" aria-label="Incidents">
      <h2>
        Incidents <span class="muted">crashes, kills, hangs, rollbacks and slow ranks</span>
      </h2>
      {incidents.length === 0 && <p class="muted">None in this run.</p>}
      {incidents.map(({ title, outcome, isGrave, window, stages, notes }, index) => (
        <article key={index} class={isGrave ? "grave" : undefined}>
          <h3>
            <button
              type="button"
              class="zoom-to"
              data-tip="Zoom to this incident"
              onClick={() => zoomTo(window)}
            >
              {title}
            </button>
          </h3>
          <p class="outcome">{outcome}</p>
          <dl>
            {stages.map(({ name, after, text, link }) => (
              <div key={`${name} ${text}`}>
                <dt class="muted">
                  {name} <span>{after}</span>
                </dt>
                <dd>
                  {text} {linkTo(link)}
                </dd>
              </div>
            ))}
          </dl>
          {notes.map(({ text, link }) => (
            <p key={text} class="note">
              {text} {linkTo(link)}
            </p>
          ))}
        </article>
      ))}
    </section>
  );
}
