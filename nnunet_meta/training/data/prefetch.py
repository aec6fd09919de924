"""Iterates over batches, and prefetches them for a GPU.

It reads in threads, so there is no worker process or shared memory that could die or leak.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import chain, count, islice, starmap

import torch

from nnunet_meta.training.data.batch_generator import BatchGenerator, BlockParameters
from nnunet_meta.training.data.patches import CropStack
from nnunet_meta.utils.filesystem import JsonDict

type LoadedBlock = tuple[BlockParameters, list[CropStack]]


def iterate_batches(generator: BatchGenerator, start_index: int, thread_count: int) -> Generator[JsonDict]:
    """Yield the batches from `start_index` on. Closing the iterator ends its threads."""
    block_index, skip_count = divmod(start_index, generator.batches_per_block)
    with closing(_load_blocks(generator, block_index, thread_count)) as blocks:
        batches = starmap(generator.build_batches, blocks)
        is_cuda = generator.device.type == "cuda"
        yield from islice(
            chain.from_iterable(_augment_on_side_stream(batches) if is_cuda else batches), skip_count, None
        )


def _load_blocks(generator: BatchGenerator, block_index: int, thread_count: int) -> Generator[LoadedBlock]:
    """Read crops on the host until the cases are uploaded, then gather the same crops on the device."""
    blocks = map(generator.sample_block, count(block_index))
    with closing(_prefetch_blocks(blocks, thread_count, pin_memory=generator.device.type == "cuda")) as host_blocks:
        device_cases, block_count = None, generator.count_blocks_before_upload()
        while device_cases is None:
            yield from islice(host_blocks, block_count)
            block_index += block_count
            device_cases = generator.upload_cases()
    for block in map(generator.sample_block, count(block_index)):
        yield block, block.extractor.gather_crops(device_cases, block.case_names)


def _prefetch_blocks(
    blocks: Iterator[BlockParameters], thread_count: int, *, pin_memory: bool
) -> Generator[LoadedBlock]:
    if not thread_count:
        yield from ((block, block.extractor.read_crops()) for block in blocks)
        return
    pending: deque[tuple[BlockParameters, Future[list[CropStack]]]] = deque()
    with ThreadPoolExecutor(thread_count, "nnunet-meta-loader") as pool:
        while True:
            # The queue grows beyond two blocks only while reading is the bottleneck.
            while len(pending) < 2 or (len(pending) <= thread_count and not pending[0][1].done()):
                block = next(blocks)
                pending.append((block, pool.submit(block.extractor.read_crops, pin_memory=pin_memory)))
            block, crops = pending.popleft()
            yield block, crops.result()


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index, priority=-1)


def _augment_on_side_stream(blocks: Iterator[list[JsonDict]]) -> Iterator[list[JsonDict]]:
    """Advance `blocks` on a second CUDA stream, concurrently with the training steps on the previous block."""
    side_stream, training_stream = _get_side_stream(torch.cuda.current_device()), torch.cuda.current_stream()
    while True:
        previous_steps = training_stream.record_event()
        with torch.cuda.stream(side_stream):
            batches = next(blocks)
        training_stream.wait_stream(side_stream)
        # All batches of a block are views of the same tensors.
        for tensor in (batches[0]["data"], *batches[0]["target"]):
            tensor.record_stream(training_stream)
        yield batches
        # Without this, the host would run ahead and fill the device memory with blocks.
        previous_steps.synchronize()
