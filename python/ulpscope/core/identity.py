"""The process's rank and the size of its job, and what launchers say of them."""

import os
from dataclasses import dataclass

# The innermost launcher comes first: torchrun and mpirun pass Slurm's variables on to their ranks.
# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step's size.
_SCHEDULERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass
class Identity:
    """Read from the launcher's environment, and corrected when the process joins a group."""

    rank: int
    world_size: int


def from_variables(rank_name: str, size_name: str) -> Identity | None:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    return Identity(int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def scheduled_task() -> Identity | None:
    """Returns this process's place among the tasks of srun or mpirun, if there are several."""
    for names in _SCHEDULERS:
        if task := from_variables(*names):
            # What is typed into the shell of `srun --pty` runs once, whatever the count of tasks.
            is_typed = names[0] == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ
            return task if task.world_size > 1 and not is_typed else None
    return None


def given_rank() -> str | None:
    """Returns the rank that the environment gives, and that a child process would inherit."""
    task = scheduled_task()
    return os.environ.get("RANK", f"task-{task.rank}" if task else None)


def scheduled_job() -> str | None:
    """Returns a name that all tasks of one srun, or of one mpirun of Open MPI, have in common."""
    if not (task := scheduled_task()):
        return None
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return os.environ.get("PMIX_NAMESPACE")
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    is_sruns = task == from_variables(*_SCHEDULERS[-1])
    return f"{job}.{step}" if job and step and is_sruns else None
