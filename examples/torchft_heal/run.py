"""Runs a torchft job in which one replica is killed and rejoins, and prints the report."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CLI = HERE.parents[1] / "dist" / "cli.js"
REPLICAS, VICTIM = 3, 2

parser = argparse.ArgumentParser(description=__doc__)
default = HERE / ".ulpscope" / "runs" / time.strftime("%Y%m%d-%H%M%S")
parser.add_argument("--dir", type=Path, default=default, help="a new folder for the run")
parser.add_argument("--kill-step", type=int, default=20)
parser.add_argument("--lossy", action="store_true", help="send the joiner bf16-rounded weights")
args = parser.parse_args()


def keep_to_loopback():
    """torchft listens on every interface, and unpickles what it is sent."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and subprocess.run([*isolated, "true"], check=False).returncode == 0:
        os.execvp("unshare", [*isolated, sys.executable, *sys.argv])
    print("No network namespace can be made here, so torchft will listen on every interface.")


def start(replica, *flags):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun would
    environment = {
        **os.environ,
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "REPLICA_GROUP_ID": str(replica),
    }
    trainer = [HERE / "train.py", f"--replica={replica}", f"--replicas={REPLICAS}", *flags]
    trainer += [f"--folder={args.dir}", f"--kill-step={args.kill_step}"]
    trainer += ["--lossy"] if args.lossy else []
    command = [sys.executable, "-m", "ulpscope", "--dir", args.dir, *trainer]
    return subprocess.Popen(command, env=environment), store


def train():
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=REPLICAS - 1, join_timeout_ms=60_000)
    os.environ["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{lighthouse.address().rsplit(':', 1)[1]}"
    replicas = [start(n, *(["--victim"] if n == VICTIM else [])) for n in range(REPLICAS)]
    try:
        replicas[VICTIM][0].wait()
        print(f"Replica {VICTIM} is gone. Starting it again.", flush=True)
        replicas[VICTIM] = start(VICTIM)
        return max(abs(process.wait()) for process, _ in replicas)
    finally:
        for process, _ in replicas:
            process.kill()
        lighthouse.shutdown()


keep_to_loopback()
interface = "lo0" if sys.platform == "darwin" else "lo"
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=interface)
args.dir.mkdir(parents=True, exist_ok=True)
print(f"torchft logs every step, so stderr goes to {args.dir / 'stderr.log'}", flush=True)
with open(args.dir / "stderr.log", "w") as log:
    os.dup2(log.fileno(), sys.stderr.fileno())
code = train()
print(f"\n$ ulpscope report {args.dir}", flush=True)
subprocess.run(["node", CLI, "report", args.dir], check=False)
sys.exit(code)
