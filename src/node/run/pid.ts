export function pidExists(pid: number): boolean {
  try {
    // Signal 0 only asks. Pid 0 would mean our own process group.
    return pid > 0 && process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "EPERM";
  }
}
