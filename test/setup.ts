import { setImmediate } from "node:timers/promises";
import { afterEach } from "vitest";

// A row of synchronous tests would keep the worker from answering vitest, which gives up in 60 s.
afterEach(() => setImmediate());
