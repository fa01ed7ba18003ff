"""All that the check asks of torch.cuda: device times, graphs, memory and the profiler."""

import gc
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import clock

T = TypeVar("T")
_CYCLES_PER_SECOND = 2e9  # About the fastest that a GPU's clock runs.


def _rehearsed_cuda() -> Any:
    """Takes only the names and arguments that torch.cuda takes, and does nothing."""
    names = "synchronize empty_cache Event _sleep CUDAGraph graph Stream stream current_stream"
    names += " default_stream set_sync_debug_mode reset_peak_memory_stats memory_allocated"
    cuda = mock.NonCallableMock(spec=[])
    for name in *names.split(), "max_memory_allocated":
        setattr(cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    cuda.Event.return_value.elapsed_time.return_value = 1.0
    cuda.memory_allocated.return_value = cuda.max_memory_allocated.return_value = 0
    cuda.current_stream.return_value = cuda.default_stream.return_value = cuda.Stream()
    cuda.graph.return_value.__exit__.return_value = None
    return cuda


class Device:
    """A GPU. For a rehearsal it is "cpu", which runs the same lines with a mock of torch.cuda."""

    def __init__(self, name: str) -> None:
        self.place, self.rehearses = torch.device(name), name == "cpu"
        self.cuda = _rehearsed_cuda() if self.rehearses else torch.cuda
        self._capturing = False

    def recover(self) -> bool:
        """Hands unused memory back, and says whether this process can go on using the GPU.

        It cannot after a CUDA fault. Nor after a failed capture, which leaves torch's allocator
        and generator capturing, and may leave the capture's stream as the current one.
        """
        try:
            self.cuda.synchronize()
            if self._capturing or self.cuda.current_stream() != self.cuda.default_stream():
                return False
            if self.cuda.memory_allocated() > 1 << 28:
                gc.collect()  # The traceback of an error holds on to tensors.
            self.cuda.empty_cache()
        except RuntimeError:
            return False
        return True

    def times(self, call: Callable[[], object]) -> dict[str, float]:
        """Seconds a call. Wall time has the host's share, and device time does not.

        For device time the GPU is first kept busy while the host queues the whole call, so that
        no gaps between launches lie between the two events.
        """
        rounds = clock.repeat(call, self.place, 0 if self.rehearses else 0.05)
        wall, on_device = median(rounds), []
        for _ in range(5 if len(rounds) > 2 else 1):
            start, end = self.cuda.Event(enable_timing=True), self.cuda.Event(enable_timing=True)
            self.cuda._sleep(int(min(3 * wall + 1e-3, 0.01) * _CYCLES_PER_SECOND))
            start.record()
            call()
            end.record()
            end.synchronize()
            on_device.append(start.elapsed_time(end) / 1e3)
        return {"wall": wall, "device": median(on_device), "spread": max(rounds) / min(rounds) - 1}

    def waits(self, call: Callable[[], object]) -> bool:
        """Whether the host waits for the device in the call, which no graph can then capture."""
        self.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            self.cuda.set_sync_debug_mode("default")
        return False

    def capture(self, call: Callable[[], T]) -> Callable[[], T]:
        """Returns a replay of the call. No earlier result with a grad_fn may be alive, because
        autograd would then join the stream that made it."""
        graph, stream = self.cuda.CUDAGraph(), self.cuda.Stream()
        stream.wait_stream(self.cuda.current_stream())
        with self.cuda.stream(stream):
            call()
        self._capturing = True
        with self.cuda.graph(graph, stream=stream):
            outputs = call()
        self._capturing = False

        def replay() -> T:
            graph.replay()
            return call() if self.rehearses else outputs  # A mock's replay computes nothing.

        return replay

    def with_peak(self, call: Callable[[], T]) -> tuple[T, int]:
        """The call's result, and the most bytes that it had allocated at once."""
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        return call(), self.cuda.max_memory_allocated() - before

    def kernels(self, call: Callable[[], object], calls: int = 3) -> list[dict[str, Any]]:
        """Each kernel's launches and seconds in one call, the slowest first."""
        kind = self.place.type.upper()
        self.cuda.synchronize()
        with profile(activities=list({ProfilerActivity.CPU, getattr(ProfilerActivity, kind)})) as p:
            for _ in range(calls):
                call()
            self.cuda.synchronize()
        seconds = defaultdict(list)
        for event in p.events():
            if event.device_type == getattr(torch.autograd.DeviceType, kind):
                seconds[event.name[:160]].append(event.time_range.elapsed_us() / 1e6)
        if not seconds:
            raise RuntimeError("the profiler saw no kernel")
        return [
            {"name": name, "launches": len(each) / calls, "seconds": sum(each) / calls}
            for name, each in sorted(seconds.items(), key=lambda item: -sum(item[1]))
        ]
