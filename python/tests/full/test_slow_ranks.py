"""The cases of several ranks that start a fresh Python for each, or need four, or wait."""

import socket

import pytest

from ranks import findings_of, ranks_of, records_of, torchrun, workers
from test_holds import finish
from test_ranks import FSDP, assert_began_on, assert_workers_are_watched, failing
from test_replicas import ADAM
from trainer import HANG_SECONDS


def test_spawned_workers_are_watched_and_their_helpers_are_not(train):
    assert_workers_are_watched(train, "spawn")


def test_two_hosts_with_no_shared_folder_meet_in_the_store(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    both = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    probe = ["-m", "ulpscope", "--dir=run", "--on-fault=pause", "--pause-timeout=1"]
    hosts = [
        torchrun(tmp_path / str(node), failing(FSDP), *both, f"--node-rank={node}", *probe)
        for node in range(2)
    ]
    try:
        output = "".join(host.communicate(timeout=HANG_SECONDS)[0] for host in hosts)
    finally:
        for host in hosts:
            host.terminate()
    assert [host.returncode for host in hosts] == [0, 0], output
    assert "turned off" not in output
    assert "frame #" not in output  # as torch logs a lost store

    ranks = records_of(tmp_path / "0" / "run")
    lines = (tmp_path / "0" / "train.py").read_text().splitlines()
    assert_began_on(ranks, 1, next(n for n, line in enumerate(lines, 1) if "# origin" in line))
    for rank in ranks:
        assert [event["step"] for event in rank.events("step")] == list(range(6))
        assert [event["step"] for event in rank.events("stopped")] == [3]
        assert len(rank.events("end")) == 1


@pytest.mark.parametrize("odd", [0, 3])
def test_one_flipped_bit_names_the_tensor_and_the_outvoted_rank(train, odd):
    body = f"""
        def before(step):
            if (rank, step) == ({odd}, 5):
                model.module.second.up.weight.data.view(torch.int32)[7, 2] ^= 1 << 12
        model = DDP(model); {ADAM}
        fit(model, opt, range(8), before=before)
    """
    (found,) = findings_of(train(workers(body, 4)))
    assert (found["kind"], found["rank"], found["step"]) == ("replica-drift", odd, 5)
    assert found["module"] == "second.up.weight"
    assert "otherModules" not in found


def test_the_replicas_of_a_hybrid_mesh_are_compared_shard_by_shard(train):
    body = f"""
        from torch.distributed.device_mesh import init_device_mesh
        shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
        def before(step):
            if (rank, step) == (3, 2): model.head.weight.data.to_local().add_(0.1)
        {ADAM}; fit(model, opt, range(4), before=before)
    """
    (found,) = findings_of(train(workers(body, 4)))
    assert (found["module"], found["step"]) == ("head.weight", 2)
    assert "between rank 3 and rank 1" in found["message"]


def test_two_stops_on_one_step_share_the_time_that_a_waiting_rank_has(start):
    body = """
    import tampering
    model = DDP(model)
    parts = [torch.optim.SGD(part.parameters()) for part in model.module.children()]
    model(torch.randn(4, 8)).sum().backward()
    dist.barrier(); hasty = dist.new_group(timeout=datetime.timedelta(seconds=6))
    if rank == 1:  # as if each of its optimizers had a silent fault
        tampering.stop_at_every_update()
        while not os.path.exists("passed"): time.sleep(0.01)
    for opt in parts: opt.step()
    open("passed", "w").close()
    dist.barrier(hasty)
    """
    run = start(workers(body, timeout=3600))
    finish(run)
    assert len(ranks_of(run)[1].events("stopped")) == 3
