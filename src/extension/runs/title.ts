export { runProgress, runTitle } from "../../node/run/title";
