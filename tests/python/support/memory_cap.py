"""Running with little memory."""

import contextlib
import resource
import sys
from pathlib import Path

import pytest
import torch


def process_bytes():
    """This process's address space, and how much of it is resident."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


@contextlib.contextmanager
def memory_cap(device, room):
    """Lets the device's memory in use grow by `room` bytes and no more."""
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    previous = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes()[0] + room, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous)
