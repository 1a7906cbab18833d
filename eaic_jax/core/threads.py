"""How independent jobs share the cores."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Job = TypeVar("Job")
Done = TypeVar("Done")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # The spare threads cover the moments in which the others wait for the interpreter.
    return ThreadPoolExecutor(cores() + 2, thread_name_prefix="eaic")


def in_threads(
    work: Callable[[Job], Done], jobs: Iterable[Job], threads: int | None = None, ahead: int = 0
) -> Iterator[Done]:
    """`map` on a thread per core, drawing only a few jobs ahead of the results.

    On a CPU, independent compiled calls beat both vmap and XLA's own threading. JAX's context managers are
    per thread, so `work` enters those that it needs. Where jobs and results are small, a large `ahead` keeps
    the threads from waiting for the consumer.
    """
    threads = threads or cores()
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, 2))
    jobs = itertools.chain(first, jobs)
    if threads == 1 or len(first) < 2:
        yield from map(work, jobs)
        return
    running = deque()
    try:
        for job in jobs:
            running.append(_pool().submit(work, job))
            if len(running) > (ahead or 2 * threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait([future for future in running if not future.cancel()])
