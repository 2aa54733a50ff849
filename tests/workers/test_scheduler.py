"""The scheduler, driven through arbitrary interleavings of answers and deaths."""

from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.task import IDLE, Failure, Result, Task


@settings(max_examples=300)
@given(
    random=st.randoms(use_true_random=True),
    count=st.integers(0, 20),
    workers=st.integers(1, 4),
    prefetch=st.integers(1, 3),
    in_order=st.booleans(),
    poison=st.sets(st.integers(0, 39), max_size=5),
    retries=st.integers(0, 2),
)
def test_every_good_sample_is_delivered_once(random, count, workers, prefetch, in_order, poison, retries):
    jobs = (Job(Task((0,), [2 * n, 2 * n + 1], [2 * n, 2 * n + 1]), serial=n) for n in range(count))
    scheduler = Scheduler(jobs, workers, prefetch, in_order, Policy("skip", retries, None))
    delivered, deaths = [], dict.fromkeys(poison, 0)
    for _ in range(20_000):
        scheduler.assign(random.randint(1, workers * prefetch))
        assert sum(map(len, scheduler.running)) <= workers * prefetch
        if scheduler.is_exhausted:
            break
        worker, event = random.randrange(workers), random.random()
        if event < 0.3 and (job := scheduler.peek()) is not None:
            scheduler.deliver(job)
            delivered += job.result.batch or []
        elif event > 0.9:
            scheduler.lost(worker, Failure("crash", IDLE))
        elif scheduler.running[worker]:
            job = scheduler.running[worker][0]
            if bad := [index for index in job.task.indices if index in poison]:
                deaths[bad[0]] += 1
                scheduler.lost(worker, Failure("crash", job.task.indices.index(bad[0]), serial=job.serial))
            else:
                scheduler.answered(worker, Result(True, job.task.indices))
    assert (delivered if in_order else sorted(delivered)) == [n for n in range(2 * count) if n not in poison]
    assert all(times == retries + 1 for index, times in deaths.items() if index < 2 * count)
