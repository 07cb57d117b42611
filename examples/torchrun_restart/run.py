"""Runs train.py under torchrun, which restarts it after a rank is killed, and prints the report.

Flags that are not listed here go to train.py.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CLI = HERE.parents[1] / "dist" / "cli.js"

parser = argparse.ArgumentParser(description=__doc__)
default = HERE / ".ulpscope" / "runs" / time.strftime("%Y%m%d-%H%M%S")
parser.add_argument("--dir", type=Path, default=default, help="a new folder for the run")
args, for_trainer = parser.parse_known_args()

torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
probe = ["-m", "ulpscope", "--dir", args.dir]
trainer = [HERE / "train.py", "--checkpoint", args.dir / "latest.pt", *for_trainer]
interface = "lo0" if sys.platform == "darwin" else "lo"
environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
job = subprocess.run([*torchrun, *loopback, *probe, *trainer], env=environment, check=False)

print(f"\n$ ulpscope report {args.dir}", flush=True)
subprocess.run(["node", CLI, "report", args.dir], check=False)
sys.exit(job.returncode)
