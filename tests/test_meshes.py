"""Sharded models and data, on four virtual devices and in two processes on this machine."""

import contextlib
import os
import socket
import subprocess
import sys

START = """
import sys, jax
check, folder, *job = sys.argv[1:]
if job:
    address, options = f"127.0.0.1:{job[0]}", {"cluster_detection_method": "deactivate"}
    options |= {"heartbeat_timeout_seconds": 10} if check == "death" else {}
    jax.distributed.initialize(address, 2, int(job[1]), coordinator_bind_address=address, **options)
from tests.meshes import main
main(check, folder)
"""


def run(check, folder, processes):
    """Each process's status, output and messages."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(4 // processes)}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(processes):
            command = [sys.executable, "-c", START, check, folder, *[str(port), str(rank)] * (processes > 1)]
            logs = [stack.enter_context((folder / f"{name}{rank}").open("w")) for name in ("out", "err")]
            started.append(
                stack.enter_context(subprocess.Popen(command, env=environment, stdout=logs[0], stderr=logs[1]))
            )
            stack.callback(started[-1].kill)
        statuses = [process.wait(240) for process in started]
    return [
        (status, *((folder / f"{name}{i}").read_text() for name in ("out", "err"))) for i, status in enumerate(statuses)
    ]


def test_four_devices(tmp_path):
    ((status, output, messages),) = run("all", tmp_path, 1)
    assert (status, output) == (0, "passed\n"), messages


def test_two_processes(tmp_path):
    for status, output, messages in run("all", tmp_path, 2):
        assert (status, output.splitlines()[-1:]) == (0, ["passed"]), messages


def test_a_process_that_dies_stops_the_other(tmp_path):
    (status, output, messages), (dead, _, _) = run("death", tmp_path, 2)
    assert (dead, status != 0, "k_eff" in output) == (9, True, False)
    assert "Lost touch with another process" in messages
