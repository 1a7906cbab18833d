import os

# Tests share the device with the subprocesses that they start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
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


@pytest.fixture(params=["direct", "host kernels", "device kernels"])
def counter(request, monkeypatch):
    """Send even small JAX arrays down each way of counting in turn."""
    from eaic_jax.counting import device, host, pieces

    if request.param != "direct":
        monkeypatch.setattr(host, "SMALL", 0)
        monkeypatch.setattr(host, "LARGE_NARROW", 64)
    if request.param == "device kernels":
        monkeypatch.setattr(pieces, "is_accelerator", lambda device: True)
        monkeypatch.setattr(device, "WORTH_A_PROGRAM", 0)
    return request.param
