import os
import sys

# Tests share the device with the subprocesses that they start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def compilations():
    """A list that gains an entry for each program compiled during the test."""
    seen = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(params=["direct", "numpy", "host kernels", "device kernels"])
def counter(request, monkeypatch):
    """Send even small JAX arrays down each way of counting in turn."""
    from eaic_jax.counting import device, pieces, plain, planning
    from eaic_jax.tensors.stored import Stored

    if request.param != "direct":
        monkeypatch.setattr(plain, "SMALL", 0)
        monkeypatch.setattr(planning, "LARGE_NARROW", 64)
    if request.param == "numpy":
        monkeypatch.setattr(
            planning, "_needs_no_jax", lambda arrays, _: all(isinstance(a, Stored | np.ndarray) for a in arrays)
        )
    if request.param == "device kernels":
        monkeypatch.setattr(pieces, "is_accelerator", lambda device: True)
        monkeypatch.setattr(device, "WORTH_A_PROGRAM", 0)
    return request.param


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `eaic`, and give its status, its output and its messages."""
    from eaic_jax.cli.app import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eaic", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
