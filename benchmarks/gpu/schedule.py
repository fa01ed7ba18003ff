"""Runs the jobs that are left, in the order of what they tell, until the time is up."""

import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.gpu import machine, sanitizer, suite
from benchmarks.gpu.plans import BACKENDS, BASELINES, FUSED, JOBS, Job
from benchmarks.gpu.processes import Result, Workers
from benchmarks.gpu.results import Results, has_error

_TIMED = "speed", "kernels", "training", "nccl", "sizes", "memory"
_TESTING_SECONDS = 120  # Before the timing. What is left of the tests then comes after it.
_MOST_SECONDS = 120  # For one job, which may first have to compile for half a minute.
_MOST_HANGS = 2  # Of a contender in a stage, which then goes on without it.
_MOST_LANES = 16  # Each process takes up to a gibibyte of the GPU's memory.


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _process_for(job: Job) -> str:
    return "baselines" if job.contender in BASELINES else job.contender


class Schedule:
    def __init__(
        self, jobs: Iterable[Job], results: Results, device: str, seconds: float, scratch: Path
    ) -> None:
        self.left = {str(job): job for job in jobs if not results.is_done(job)}
        self.results, self.device, self.scratch = results, device, scratch
        self.start, self.end = time.monotonic(), time.monotonic() + seconds
        self.workers = Workers(device)
        self.hangs: Counter[tuple[str, str]] = Counter()

    def run(self, build: Callable[[float], None]) -> None:
        """`build` takes a deadline. Only the smoke tests that do not need it run meanwhile."""
        if not self.left:
            return
        builder = threading.Thread(target=build, args=[self.end], daemon=True)
        builder.start()
        smoke = self._of("smoke")
        self._run([job for job in smoke if job.contender != "cuda"])
        builder.join()
        self._run(self._of("smoke"))
        if not self._drop_broken(smoke):
            return

        if self._of(*_TIMED):
            warming = self._warming(self._of("speed", "kernels", "sizes"))
            testing = min(time.monotonic() + _TESTING_SECONDS, self.end)
            self._run(self._of("sanitizer", "tests") + warming, deadline=testing)
        for stage in _TIMED:
            self._run(self._of(stage), alone=True)
        self._run(self._of("sanitizer", "tests", "suite"))
        halfway = (time.monotonic() + self.end) / 2
        self._run(self._warming(self._of("sweep")), deadline=halfway)
        self._run(self._of("sweep"), alone=True)

    def _of(self, *stages: str) -> list[Job]:
        return [job for job in self.left.values() if job.stage in stages]

    def _warming(self, jobs: list[Job]) -> list[Job]:
        """Compiling takes most of a timing's time, and can share the machine with the tests."""
        warming = (
            job._replace(stage="warm-up", task="warm")
            for name in ("compiled", "triton")
            for job in jobs
            if job.contender == name and job.arguments.get("n", 0) <= 16384
        )
        return list({str(job): job for job in warming}.values())

    def _drop_broken(self, smoke: list[Job]) -> bool:
        """Leaves out each back end that passed none of its smoke tests. Says whether to go on."""
        tried = {job.contender for job in smoke}
        works = {x.contender for x in JOBS if x.stage == "smoke" and self.results.is_done(x)}
        for name in (name for name in BACKENDS if name in tried - works):
            say(f"{name} passed no smoke test, and is left out.")
            self.left = {key: job for key, job in self.left.items() if job.contender != name}
        return not set(FUSED) <= tried - works

    def _run(self, jobs: list[Job], alone: bool = False, deadline: float | None = None) -> None:
        """Jobs that are timed run `alone`. The others share the GPU, and have a core each.

        Each call has new processes, as the profiler slows down the launches that come after it.
        """
        queue, deadline = deque(jobs), deadline or self.end
        if not queue or time.monotonic() > deadline:
            return
        stages = ", ".join(dict.fromkeys(job.stage for job in jobs))
        say(f"{time.monotonic() - self.start:3.0f} s: {stages} ({len(jobs)} jobs)")

        def lane() -> None:
            while time.monotonic() < deadline:
                try:
                    upcoming = list(queue)[:8] if alone else ()
                    job = queue.popleft()
                except IndexError:
                    return
                for each in upcoming:
                    self.workers.prepare(_process_for(each))
                self._attempt(job, deadline)

        count = 1 if alone else min(machine.cores(), _MOST_LANES)
        lanes = [threading.Thread(target=lane, daemon=True) for _ in range(count)]
        for thread in lanes:
            thread.start()
        for thread in lanes:
            thread.join()
        self.workers.close()

    def _attempt(self, job: Job, deadline: float) -> None:
        start = time.monotonic()
        try:
            result = self._result(job, deadline)
        except Exception:
            result = {"error": traceback.format_exc()[-3000:]}
        if result is None or job.task == "warm":
            return
        self.results.add(job, result | {"job_seconds": round(time.monotonic() - start, 1)})
        if "unfinished" not in result:
            del self.left[str(job)]
        if job.stage == "smoke" and has_error(result):
            say(f"Failed: {job}")

    def _result(self, job: Job, deadline: float) -> Result | None:
        """None if the job is left for later."""
        if missing := machine.missing(job.stage):
            return {"not run": f"it needs {' and '.join(missing)}"}
        if job.task == "tests":
            log = self.scratch / f"tests-{JOBS.index(job)}.jsonl"
            return suite.run_tests(self.device, job.contender, deadline, log, **job.arguments)
        if job.task == "sanitize":
            if self.device != "cuda":
                return {"not run": "compute-sanitizer needs a GPU"}
            return sanitizer.sanitize(self.device, job.contender, deadline, **job.arguments)
        if self.hangs[job.stage, job.contender] >= _MOST_HANGS:
            return None
        limit = time.monotonic() + _MOST_SECONDS
        result = self.workers.ask(_process_for(job), job[1:], min(limit, deadline))
        if result is None and limit < deadline:
            self.hangs[job.stage, job.contender] += 1
            return {"error": f"no answer in {_MOST_SECONDS} s"}
        return result
