"""Ordered, bounded concurrency, so that decoding, inference and encoding overlap in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import repeat

import torch

MAX_WORKERS = 8  # more threads only contend for the GIL
QUEUE_LENGTH = 4  # results that wait for the consumer, besides one for each worker


@contextmanager
def divide_torch_threads() -> Iterator[int]:
    """Yields a number of workers, and gives each its share of PyTorch's threads. Small networks scale better so."""
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, MAX_WORKERS)
    torch.set_num_threads(thread_count // worker_count)
    try:
        yield worker_count
    finally:
        torch.set_num_threads(thread_count)


def map_parallel[InputT, OutputT](
    function: Callable[[InputT], OutputT], items: Iterable[InputT], worker_count: int, queue_length: int = QUEUE_LENGTH
) -> Generator[OutputT]:
    """Like `map`, with `function` in worker threads. `items` is read in the consumer's thread."""
    pool, futures = ThreadPoolExecutor(worker_count), deque[Future[OutputT]]()
    try:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) >= worker_count + queue_length:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads[InputT, OutputT](
    function: Callable[[InputT], OutputT], items: Iterable[InputT]
) -> Generator[OutputT]:
    """`map_parallel` on every core, for decoding, warping and encoding, during which Pillow releases the GIL."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    worker_count = min(MAX_WORKERS, cpu_count)
    return map_parallel(function, items, worker_count, 32 * worker_count)


def prefetch_items[ItemT](items: Generator[ItemT]) -> Generator[ItemT]:
    """Runs a generator of values other than None in a thread of its own, and closes it at the end."""
    with closing(items), closing(map_parallel(lambda _: next(items, None), repeat(None), 1)) as results:
        for item in results:
            if item is None:
                return
            yield item
