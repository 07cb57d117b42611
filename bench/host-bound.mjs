// The probe's cost on models whose step is all host time.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

const flags = [join(root, "bench", "probe.py"), "--dtype=float32", "--other-steps=0"];
run(venvPython, [...flags, "--model=host-bound", "--start-up=100", "--steps=300", "--repeats=6"]);
run(venvPython, [...flags, "--model=many-modules", "--steps=30"]);
