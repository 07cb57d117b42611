import { useState } from "preact/hooks";
import { formatShare } from "../../src/protocol/format";
import type { Profile, SourceLine } from "../../src/protocol/profile";
import { describeOperation, joinParts } from "../../src/run/describe";
import {
  describeGain,
  describeProfile,
  isWorthKeeping,
  lineTitle,
  type ProfileNode,
  profileSections,
  profileTree,
} from "../../src/run/profile";
import "./profile.css";

const LISTED_LINES = 12;
/** A module with at least this share starts open. */
const OPEN_SHARE = 0.25;

/** Both are absent in the exported report, which has no editor. */
interface Actions {
  onOpen?: (source: SourceLine) => void;
  onKeep?: (source: SourceLine) => void;
}

export function ProfileView({ profile, ...actions }: { profile: Profile } & Actions) {
  const tree = profileTree(profile);
  return (
    <div class="profile">
      <p class="summary">{describeProfile(profile)}</p>
      {profile.lines.length > 0 && <Lines profile={profile} {...actions} />}
      {tree.length > 0 && (
        <section aria-label="Modules">
          <h3>Modules</h3>
          {tree.map((node) => (
            <Branch key={node.key} node={node} depth={0} {...actions} />
          ))}
        </section>
      )}
      {profileSections(profile).map(({ title, remarks }) => (
        <section key={title} aria-label={title}>
          <h3>{title}</h3>
          {remarks.map(({ text, source }) => (
            <p key={`${source?.line} ${text}`}>
              {source && <Source source={source} {...actions} />} {text}
            </p>
          ))}
        </section>
      ))}
    </div>
  );
}

function Lines({ profile, ...actions }: { profile: Profile } & Actions) {
  const { onKeep } = actions;
  return (
    <table aria-label="Lines">
      <thead>
        <tr>
          <th>Share of the error</th>
          <th>Line</th>
          <th>Error with it in fp32</th>
        </tr>
      </thead>
      <tbody>
        {profile.lines.slice(0, LISTED_LINES).map((line) => {
          const gain = describeGain(profile, line);
          return (
            <tr key={`${line.file}:${line.line}`}>
              <td>
                <Share share={line.share} />
              </td>
              <td>
                <Source source={line} {...actions} />{" "}
                <span class="muted">
                  {joinParts([
                    line.module,
                    [...new Set(line.ops.map(describeOperation))].join(", "),
                  ])}
                </span>
              </td>
              <td>
                {gain ?? <span class="muted">not tried</span>}{" "}
                {onKeep && isWorthKeeping(profile, line) && (
                  <button type="button" class="source" onClick={() => onKeep(line)}>
                    Keep in fp32
                  </button>
                )}
              </td>
            </tr>
          );
        })}
      </tbody>
    </table>
  );
}

function Branch({ node, depth, ...actions }: { node: ProfileNode; depth: number } & Actions) {
  const [isOpen, setOpen] = useState(node.share >= OPEN_SHARE);
  return (
    <>
      <div class="branch">
        <Share share={node.share} />
        <span style={{ paddingLeft: `${depth * 14}px` }}>
          {node.source ? (
            <Source source={node.source} {...actions} />
          ) : (
            <button type="button" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
              {node.label}
            </button>
          )}
        </span>
      </div>
      {isOpen &&
        node.children.map((child) => (
          <Branch key={child.key} node={child} depth={depth + 1} {...actions} />
        ))}
    </>
  );
}

function Share({ share }: { share: number }) {
  return (
    <span class="share">
      <span class="bar" style={{ width: `${share * 100}%` }} />
      <span>{formatShare(Number(share.toFixed(3)) || share)}</span>
    </span>
  );
}

function Source({ source, onOpen }: { source: SourceLine } & Actions) {
  if (!onOpen) return <code title={source.file}>{lineTitle(source)}</code>;
  return (
    <button type="button" class="source" title={source.file} onClick={() => onOpen(source)}>
      {lineTitle(source)}
    </button>
  );
}
