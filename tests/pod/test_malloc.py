"""The hints for glibc and Linux have their effect, and change no byte."""

import ctypes
import mmap
import re
import subprocess
import sys
from pathlib import Path

from tests.kit.parts import need
from tunelet_pod.malloc import prefer_huge_pages

THREADS = """
import ctypes, threading
from tunelet_pod.malloc import limit_arenas
limit_arenas()
barrier = threading.Barrier(32)
threads = [threading.Thread(target=lambda: (bytearray(4096), barrier.wait())) for _ in range(32)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
ctypes.CDLL(None).malloc_stats()
"""
FREED = """
import psutil
from tunelet_pod.malloc import unmap_freed_buffers
unmap_freed_buffers(2**20)
bytearray(2**24)  # Freeing it would raise the threshold.
before = psutil.Process().memory_info().rss
pairs = [(bytearray(b"x") * 2**22, bytearray(b"x") * 2**19) for _ in range(16)]
pairs = [small for _, small in pairs]
print(psutil.Process().memory_info().rss - before)
"""


def test_a_freed_buffer_leaves_the_process_though_later_allocations_stay():
    need(hasattr(ctypes.CDLL(None), "malloc_stats"), "glibc")
    kept = int(subprocess.check_output([sys.executable, "-c", FREED]))
    assert kept < 16 * 2**20  # The small ones take 8 MiB, and the freed ones took 64.


def test_many_threads_share_a_few_arenas():
    need(hasattr(ctypes.CDLL(None), "malloc_stats"), "glibc")
    statistics = subprocess.run([sys.executable, "-c", THREADS], capture_output=True, text=True, check=True).stderr
    assert statistics.count("Arena ") == 8


def test_only_whole_huge_pages_within_a_buffer_are_marked():
    need(Path("/sys/kernel/mm/transparent_hugepage").exists(), "transparent huge pages")
    with mmap.mmap(-1, 8 * 2**20, flags=mmap.MAP_PRIVATE) as buffer:
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        start = address + -address % 2**21 + 1
        prefer_huge_pages(start, 4 * 2**20)
        pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)"
        areas = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    marked = [(int(first, 16), int(end, 16)) for first, end, flags in areas if " hg" in flags]
    assert (start - 1 + 2**21, start - 1 + 2**22) in marked
