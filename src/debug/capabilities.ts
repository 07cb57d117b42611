import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { FILTERS } from "./breakpoints/filters";

export const CAPABILITIES: Dap.Capabilities = {
  supportsConfigurationDoneRequest: true,
  supportsExceptionInfoRequest: true,
  supportsExceptionFilterOptions: true,
  supportsFunctionBreakpoints: true,
  supportsConditionalBreakpoints: true,
  supportsHitConditionalBreakpoints: true,
  supportsEvaluateForHovers: true,
  supportsCompletionsRequest: true,
  completionTriggerCharacters: [".", ":"],
  supportsStepBack: true,
  exceptionBreakpointFilters: FILTERS,
};
