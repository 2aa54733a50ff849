"""The scheduler, driven through any sequence of answers, deaths, stragglers and changes of pace."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell.order.shard import Step
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.window import Window
from batchwell.workers.task import IDLE, Failure, Result, Task


def jobs_of(epoch, count, workers, policy, is_early=False):
    for n in range(count):
        indices = [100 * epoch + 2 * n, 100 * epoch + 2 * n + 1]
        task = Task((epoch,), [2 * n, 2 * n + 1], indices)
        yield Job(task, Step(task.positions, indices, ()), policy, n % workers, is_early=is_early)


@settings(max_examples=300)
@given(
    random=st.randoms(use_true_random=True),
    count=st.integers(1, 40),
    workers=st.integers(1, 4),
    prefetch=st.integers(1, 3),
    in_order=st.booleans(),
    may_leave_turns=st.booleans(),
    poison=st.sets(st.integers(0, 179), max_size=5),
    retries=st.integers(0, 2),
)
def test_every_good_sample_is_delivered_once_and_in_its_own_epoch(
    random, count, workers, prefetch, in_order, may_leave_turns, poison, retries
):
    def from_epoch(epoch):
        policy = Policy("skip", retries, None)
        return itertools.chain(
            jobs_of(epoch, count, workers, policy), jobs_of(epoch + 1, count, workers, policy, is_early=True)
        )

    window = Window(workers, prefetch, may_widen=True, may_group=True)
    scheduler = Scheduler(from_epoch(0), window, in_order, may_leave_turns)
    deaths, serials = dict.fromkeys(poison, 0), itertools.count()
    for epoch in (0, 1):
        delivered = []
        for _ in range(20_000):
            for job in scheduler.assign(random.randint(1, window.size)):
                job.serial = next(serials)
                if in_order and not may_leave_turns:
                    assert job.worker == job.step.positions[0] // 2 % workers
            if scheduler.is_exhausted:
                break
            worker, event = random.randrange(workers), random.random()
            if event < 0.3 and (job := scheduler.peek()) is not None:
                scheduler.deliver(job)
                delivered += job.result.batch or []
            elif event > 0.98:
                window.review(random.choice([0, 1]), 1, 50)
            elif event > 0.96:
                scheduler.straggler_met(50, is_slow_sample=True)
            elif event > 0.9:
                scheduler.lost(worker, Failure("crash", IDLE))
            elif scheduler.running[worker]:
                job = scheduler.running[worker][0]
                if bad := [index for index in job.task.indices if index in poison]:
                    deaths[bad[0]] += 1
                    row = job.task.indices.index(bad[0])
                    scheduler.lost(worker, Failure("crash", row, serial=job.serial))
                else:
                    scheduler.answered(worker, Result(True, job.task.indices))
            assert window.size <= 50
        whole = range(100 * epoch, 100 * epoch + 2 * count)
        assert (delivered if in_order else sorted(delivered)) == [n for n in whole if n not in poison]
        assert all(times == retries + 1 for index, times in deaths.items() if index in whole)
        jobs = from_epoch(epoch + 1)
        assert scheduler.go_on_with(jobs, list(itertools.islice(jobs, scheduler.early_jobs)))


def test_a_widened_window_narrows_again_when_stragglers_stay_away():
    window = Window(workers=4, prefetch=2, may_widen=True)
    while window.widen(most_batches=30):
        pass
    assert window.size == 24
    for _ in range(100):
        window.review(seconds_per_batch=1, batch_bytes=1, most_batches=30)
    assert window.size == 8
