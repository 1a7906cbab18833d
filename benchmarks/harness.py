"""Runs each contender in a process of its own, so that its first call and its peak memory are its own."""

import dataclasses
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ONE_READ = "One read"
"""A floor rather than a peer. Its result is the bytes that it read."""


@dataclasses.dataclass
class Job:
    """`ours` and each peer prepare their input and return the function to time, whose results must `agree`."""

    name: str
    ours: Callable
    peers: dict[str, Callable]
    agree: Callable
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    """The least that a peer's time over ours should be."""


@dataclasses.dataclass
class Timing:
    result: object
    first: float
    warm: float
    compilations: list[float]
    host_bytes: int
    device_bytes: int


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def _device_memory():
    """In use now, and at most."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    stats = (jax and jax.devices()[0].memory_stats()) or {}
    return stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0)


def measure(prepare, seconds):
    function, compilations = prepare(), []
    if jax := sys.modules.get("jax"):
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, duration, **_: compilations.append(duration) if "backend_compile" in event else None
        )
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    host, device, times = _status("VmRSS"), _device_memory()[0], []
    while len(times) < 4 or (sum(times[1:]) < seconds and len(times) < 100):
        began = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - began)
        if len(times) == 2 and times[1] > 2 * seconds:
            break
    getattr(function, "close", lambda: None)()
    return Timing(
        result,
        times[0],
        statistics.median(times[1:]),
        compilations,
        max(_status("VmHWM") - host, getattr(function, "peak", 0), 0),
        _device_memory()[1] - device,
    )


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run(jobs, seconds, on_gpu):
    """Print a Markdown table, and return whether every result agreed."""
    print(
        f"| Job | Contender | Warm | Ours is | First call | Compiling | Extra {'GPU ' * on_gpu}memory |\n"
        + "|---" * 7
        + "|"
    )
    timings, agreed, notes = {}, True, []
    for job in jobs:
        for name, prepare in {"eaic_jax": job.ours, **job.peers}.items():
            if prepare not in timings:
                timings[prepare] = in_own_process(measure, prepare, seconds)
            timing, ours = timings[prepare], timings[job.ours]
            same = timing is ours or name == ONE_READ or job.agree(ours.result, timing.result)
            agreed &= bool(same)
            if name == ONE_READ:
                notes.append(f"{job.name}: one read runs at {timing.result / timing.warm / 1e9:,.0f} GB/s.")
            if target := job.targets.get(name):
                verdict = "met" if timing.warm / ours.warm >= target else "missed"
                notes.append(f"{job.name}: the target of {target:.2g}x beside {name} is {verdict}.")
            cells = [
                job.name if timing is ours else "",
                name + ("" if same else " (RESULTS DIFFER)"),
                f"{timing.warm * 1e3:,.1f} ms",
                "" if timing is ours else f"**{timing.warm / ours.warm:.1f}x**",
                f"{timing.first:.2f} s",
                f"{sum(timing.compilations):.2f} s ({len(timing.compilations)})" if timing.compilations else "",
                f"{(timing.device_bytes if on_gpu else timing.host_bytes) / 2**20:,.0f} MB",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    print("", *notes, sep="\n")
    return agreed


def describe_device():
    import jax

    return jax.default_backend(), jax.devices()[0].device_kind
