import type { FromCheckPage, ToCheckPage } from "../../src/protocol/check-page";
import { connectToHost } from "../shared/host";

export const host = connectToHost<ToCheckPage, FromCheckPage>();
