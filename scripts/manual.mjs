// The README and the manual as one Markdown page, for reading inside VS Code.
import { copyFileSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, posix } from "node:path";
import { root } from "./paths.mjs";

const LINK = /\[([^\]]+)\]\(([^)\s]+)\)/g;
// Splitting by this leaves prose at the even indices.
const CODE_BLOCK = /(```[\s\S]*?```)/;
// A picture alone on its line, or a table whose only row holds pictures.
const PICTURES = /^(\|.*\n\|.*\n\| )?!\[.*\n/gm;
const PICTURES_ELSEWHERE = "**Ulpscope: Open Manual** shows this page with its pictures.\n";

const read = (file) => readFileSync(join(root, file), "utf8").replaceAll("\r\n", "\n");
const docs = (suffix) => readdirSync(join(root, "docs")).filter((name) => name.endsWith(suffix));

/** Writes what Open Manual shows. */
export function writeManual(folder) {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, "Ulpscope.md"), onePage());
  for (const name of docs(".png")) copyFileSync(join(root, "docs", name), join(folder, name));
}

/**
 * Returns the Markdown of the extension's page. VS Code shows a picture there only from an HTTPS
 * server, which the project does not have. It drops relative paths, files and `data:` URIs.
 */
export function extensionPage() {
  let left = 1;
  return onePage().replace(PICTURES, () => (left-- > 0 ? PICTURES_ELSEWHERE : ""));
}

/** The extension's page cannot open other files, so each link becomes an anchor. */
function onePage() {
  // Whoever reads this has the extension already, and has no need to build it first.
  // The pictures go one below the other, since a preview cannot enlarge them.
  const opening = (table) =>
    [read("media/start.md"), ...table.match(/!\[.*?\)/g), "## From source\n"].join("\n\n");
  const readme = read("README.md").replace(PICTURES, opening);
  const pages = docs(".md")
    .map((name) => `docs/${name}`)
    .sort((a, b) => readme.indexOf(a) - readme.indexOf(b));
  const files = ["README.md", ...pages, "CHANGELOG.md"];
  return files
    .map((file) => withAnchors(file, file === "README.md" ? readme : read(file), files))
    .join("\n");
}

function withAnchors(file, text, files) {
  const link = (whole, label, target) => {
    if (URL.canParse(target)) return whole;
    if (target.endsWith(".png")) return `[${label}](${posix.basename(target)})`;
    const [path, heading] = target.split("#");
    const to = path ? posix.join(posix.dirname(file), path) : file;
    return files.includes(to) ? `[${label}](#${anchor(to, heading)})` : label;
  };
  const heading = (_, marks, title) =>
    `${marks} <a id="${anchor(file, marks === "#" ? "" : title)}"></a>${title}`;
  const convert = (prose) => prose.replace(LINK, link).replace(/^(#+) (.*)$/gm, heading);
  return text
    .split(CODE_BLOCK)
    .map((part, index) => (index % 2 ? part : convert(part)))
    .join("");
}

/** Takes a heading as it is written, or as a link spells it. */
function anchor(file, heading = "") {
  const slug = heading.replace(/[^\w -]/g, "").replaceAll(" ", "-");
  return `${posix.basename(file, ".md")}--${slug}`.toLowerCase();
}
