"""A model of PyTorch's CUDA caching allocator with expandable segments, as verl trains with them.

It follows c10/cuda/CUDACachingAllocator.cpp: a pool for each stream and size class, the best fit
among the free blocks, and else the end of the pool's one segment, which grows by whole pages.
"""

from collections import defaultdict, deque

MIB = 2**20
ROUNDING, LARGEST_SMALL = 512, MIB
SMALL_PAGE, LARGE_PAGE = 2 * MIB, 20 * MIB
# FSDP1's rate limiter lets the CPU run this many freed units ahead of the GPU.
UNITS_IN_FLIGHT = 2


def rounded_up(size, step):
    return -(-size // step) * step


class Pool:
    def __init__(self):
        self.gaps = {}  # sizes, by address
        self.end = self.highest = 0

    def allocate(self, size):
        fitting = [(room, address) for address, room in self.gaps.items() if room >= size]
        if not fitting:
            self.end += size
            self.highest = max(self.highest, self.end)
            return self.end - size
        room, address = min(fitting)
        del self.gaps[address]
        if room > size:
            self.gaps[address + size] = room - size
        return address

    def free(self, address, size):
        size += self.gaps.pop(address + size, 0)
        for start in [start for start, room in self.gaps.items() if start + room == address]:
            address, size = start, size + self.gaps.pop(start)
        if address + size == self.end:
            self.end = address
        else:
            self.gaps[address] = size


class CachingAllocator:
    """A block of one of the `late_streams` is free only once the GPU has caught up with it."""

    def __init__(self, late_streams=()):
        self.pools, self.blocks = defaultdict(Pool), {}
        self.in_flight = {stream: deque() for stream in late_streams}

    def allocate(self, key, size, stream):
        self._catch_up(self.in_flight.get(stream, ()), UNITS_IN_FLIGHT - 1)
        size = rounded_up(size, ROUNDING)
        pool = self.pools[stream, size <= LARGEST_SMALL]
        self.blocks[key] = stream, pool, pool.allocate(size), size

    def free(self, key):
        if key not in self.blocks:  # it is older than the allocator
            return
        stream, pool, address, size = self.blocks.pop(key)
        if stream in self.in_flight:
            self.in_flight[stream].append((pool, address, size))
        else:
            pool.free(address, size)

    def synchronize(self):
        for blocks in self.in_flight.values():
            self._catch_up(blocks, 0)

    def reserved_bytes(self):
        return sum(
            rounded_up(pool.highest, SMALL_PAGE if is_small else LARGE_PAGE)
            for (_, is_small), pool in self.pools.items()
        )

    @staticmethod
    def _catch_up(blocks, left):
        while len(blocks) > left:
            pool, address, size = blocks.popleft()
            pool.free(address, size)
