"""`python -m benchmarks.gpu_host_costs`: the CPU's share of `transform_on="gpu"`, measured without a GPU.

CUDA, nvJPEG and the kernels are replaced by calls that return at once, so their own cost is not included.
"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.harness import in_fresh_process
from benchmarks.workloads import gpu, images

ROUNDS, BATCHES = 3, 5


def main():
    if reason := images.missing_photos():
        print(f"skipped, {reason}")
        return
    for rand_augment in (False, True):
        print("with RandAugment" if rand_augment else "without RandAugment")
        rounds = [in_fresh_process(costs, rand_augment) for _ in range(ROUNDS)]
        for name in rounds[0]:
            print(f"  {name:56} {statistics.median(each[name] for each in rounds):8.3f} ms")


def costs(rand_augment):
    import batchwell

    device = idle_gpu()
    steps = images.our_steps(rand_augment)
    with tempfile.TemporaryDirectory() as folder:
        dataset = images.later_epochs(steps, Path(folder))
    options = {"shuffle": True, "seed": 0, "num_workers": 1, "drop_last": True}
    on_cpu, _, _ = timed(batchwell.DataLoader(dataset, gpu.BATCH, **options))
    worker, trainer, in_next = timed(
        batchwell.DataLoader(dataset, gpu.BATCH, device=device, transform_on="gpu", **options)
    )
    return {
        'a worker, for each picture, with transform_on="cpu"': on_cpu / gpu.BATCH,
        'a worker, for each picture, with transform_on="gpu"': worker / gpu.BATCH,
        "the training process, for each batch": trainer,
        "of that in next(), with the batch ready": in_next,
        "Batched, for each batch": batched_milliseconds(steps[1:], device),
    }


def idle_gpu():
    """The name of a pretended device that does nothing."""
    from batchwell.augment.gpu import nvjpeg

    pretended = gpu.stand_in()
    pretended.kernels = lambda *arguments: None
    nvjpeg.Decoder.decode = lambda *arguments: None
    return pretended.device


def timed(loader):
    """Milliseconds for each batch: CPU time of the worker and of this process, and time in `next()`."""
    with loader:
        batches = iter(loader)
        next(batches)
        workers = psutil.Process().children(recursive=True)
        wait_until_idle(workers)  # both readings of the worker's time are taken while it rests
        worker, trainer, waits = -cpu_seconds(workers), -time.process_time(), []
        for _ in range(BATCHES):
            start = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - start)
            del batch
            wait_until_idle(workers)
        worker, trainer = worker + cpu_seconds(workers), trainer + time.process_time()
    return worker / BATCHES * 1e3, trainer / BATCHES * 1e3, statistics.median(waits) * 1e3


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def wait_until_idle(processes):
    time.sleep(0.05)
    while any(process.status() == psutil.STATUS_RUNNING for process in processes):
        time.sleep(0.05)


def batched_milliseconds(steps, device):
    """Its draws and tables. The pictures are tiny, so that copying them does not count."""
    from batchwell.augment import Batched

    batched, batch = Batched(steps), torch.zeros(gpu.BATCH, 4, 4, 3, dtype=torch.uint8, device=device)
    start = time.perf_counter()
    for _ in range(50):
        batched(batch)
    return (time.perf_counter() - start) / 50 * 1e3


if __name__ == "__main__":
    main()
