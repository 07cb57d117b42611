import { Failure } from "../failure";
import { RULES } from "./catalog";
import { isDeepSpeedConfig, looksLikeDeepSpeedConfig } from "./config/deepspeed";
import { parseJson, parseYaml } from "./config/parse";
import { PythonSyntax } from "./python/parse";
import { traceModule } from "./python/trace-module";
import { isRelevant, type Language } from "./relevance";
import type { Report, Rule, Severity, Subjects } from "./rule";
import { Suppressions } from "./suppression";
import { unwrap } from "./torch/wrappers";

export interface Hazard extends Report {
  rule: string;
  severity: Severity;
}

/** Checks one file, again after each edit if need be. */
export class FileLinter {
  private syntax?: PythonSyntax;

  constructor(readonly language: Language) {}

  /** In the order of the text. */
  lint(text: string): Hazard[] {
    if (!isRelevant(this.language, text)) return [];
    try {
      const hazards = this.hazardsIn(text);
      const isComment = (offset: number) => this.python(text)?.isComment(offset) ?? true;
      const suppressions = new Suppressions(text, isComment);
      return hazards
        .filter(({ rule, at }) => !suppressions.hides(rule, at))
        .sort((a, b) => a.at.from - b.at.from);
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      throw new Failure("too-deep", "Its code is nested too deeply to check.", { cause: error });
    }
  }

  /** The syntax of `text`, if this is a Python file. */
  python(text: string): PythonSyntax | undefined {
    if (this.language !== "python") return undefined;
    if (this.syntax?.text !== text) this.syntax = new PythonSyntax(text, this.syntax);
    return this.syntax;
  }

  private hazardsIn(text: string): Hazard[] {
    const syntax = this.python(text);
    if (syntax) return apply("python", traceModule(syntax.module(), unwrap));
    const isYaml = this.language === "yaml";
    const { root, fault } = isYaml ? parseYaml(text) : parseJson(text);
    const isConfig = isYaml || (root && isDeepSpeedConfig(root));
    const isBroken = fault && (isConfig || looksLikeDeepSpeedConfig(text));
    return [
      ...(isBroken ? apply("syntax", { text, fault }) : []),
      ...(root && isConfig ? apply(isYaml ? "accelerate" : "deepspeed", root) : []),
    ];
  }
}

function apply<Subject extends keyof Subjects>(
  kind: Subject,
  subject: Subjects[Subject],
): Hazard[] {
  const rules = RULES.filter((rule) => rule.subject === kind) as Rule<Subject>[];
  return rules.flatMap((rule) => {
    // A function that is called twice is walked twice, and reports the same place each time.
    const byPlace = new Map<string, Hazard>();
    for (const report of rule.check(subject)) {
      const place = `${report.at.from}-${report.at.to}`;
      const severity = report.severity ?? rule.severity;
      const earlier = byPlace.get(place);
      if (earlier && (earlier.severity !== "info" || severity === "info")) continue;
      // The span may be a syntax node, which the next edit moves.
      const at = { from: report.at.from, to: report.at.to };
      byPlace.set(place, { ...report, at, rule: rule.id, severity });
    }
    return [...byPlace.values()];
  });
}
