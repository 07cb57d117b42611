import { readdirSync, readFileSync } from "node:fs";
import { join, posix } from "node:path";
import { root } from "./paths.mjs";

const LINK = /\[([^\]]+)\]\(([^)\s]+)\)/g;
// Splitting by this leaves prose at the even indices.
const CODE_BLOCK = /(```[\s\S]*?```)/;
// A picture alone on its line, or a table whose only row holds pictures.
const PICTURES = /^(\|.*\n\|.*\n\| )?!\[.*\n/gm;

/**
 * Returns the Markdown of the extension's page in VS Code: the README, followed by the manual.
 *
 * That page cannot open other files, so each link becomes an anchor within it. It shows pictures
 * only from an HTTPS server, which the project does not have, so they are left out.
 */
export function extensionPage() {
  const read = (file) => readFileSync(join(root, file), "utf8").replaceAll("\r\n", "\n");
  const readme = read("README.md");
  const pages = readdirSync(join(root, "docs"))
    .filter((name) => name.endsWith(".md"))
    .map((name) => `docs/${name}`)
    .sort((a, b) => readme.indexOf(a) - readme.indexOf(b));
  const files = ["README.md", ...pages, "CHANGELOG.md"];
  return files.map((file) => withAnchors(file, read(file), files)).join("\n");
}

function withAnchors(file, text, files) {
  const link = (whole, label, target) => {
    if (URL.canParse(target)) return whole;
    const [path, heading] = target.split("#");
    const to = path ? posix.join(posix.dirname(file), path) : file;
    return files.includes(to) ? `[${label}](#${anchor(to, heading)})` : label;
  };
  const heading = (_, marks, title) =>
    `${marks} <a id="${anchor(file, marks === "#" ? "" : title)}"></a>${title}`;
  const convert = (prose) =>
    prose
      .replace(PICTURES, "")
      .replace(LINK, link)
      .replace(/^(#+) (.*)$/gm, heading);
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
