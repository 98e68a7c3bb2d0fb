"""Tunes how glibc and Linux provide large buffers. Elsewhere it does nothing."""

import ctypes
import mmap

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_ARENAS = 8
_HUGE_PAGE_BYTES = 2 * 2**20

_libc = ctypes.CDLL(None)


def limit_arenas() -> None:
    """Keeps this process's memory from growing with the node's cores. Call it before any thread starts.

    glibc gives threads up to eight arenas for each core, and each arena keeps the buffers that were freed in it.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, _ARENAS)


def unmap_freed_buffers(min_bytes: int) -> None:
    """Makes glibc return a freed buffer of `min_bytes` or more to the operating system.

    By default it keeps those of up to 32 MiB in its heap, where small allocations split them. A process that frees and
    allocates such buffers all the time then holds several times what it uses.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, min_bytes)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**23)  # Or it would now shrink the heap after nearly every free.


def prefer_huge_pages(address: int, length: int) -> None:
    """Asks for huge pages for a buffer that is about to be filled. Page faults otherwise cost more than the copy."""
    skipped = -address % _HUGE_PAGE_BYTES
    if hasattr(mmap, "MADV_HUGEPAGE") and length - skipped >= _HUGE_PAGE_BYTES:
        whole = (length - skipped) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole), mmap.MADV_HUGEPAGE)
