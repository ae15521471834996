"""Replays a step as a CUDA graph, so that a token costs one launch instead of hundreds."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor], None]
"""Reads its input and writes to fixed addresses. Running it twice must equal running it once."""


class Graphs:
    """One graph for each shape of a step's input, captured when that shape is first seen."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self._device = device
        self._stream = torch.cuda.Stream(device) if enabled else None
        self._graphs: dict[tuple[int, ...], tuple[Tensor, torch.cuda.CUDAGraph]] = {}

    def run(self, step: Step, batch: Tensor) -> None:
        """Do `step(batch)`, for a batch that is on the host. `step` must always be the same."""
        if self.enabled and batch.shape not in self._graphs:
            self._capture(step, batch)
        if not self.enabled:
            step(batch.to(self._device))
            return
        fixed, graph = self._graphs[batch.shape]
        fixed.copy_(batch)
        graph.replay()

    def clear(self) -> None:
        """Forget every graph. Call it before moving a tensor that the step uses."""
        self._graphs.clear()

    def _capture(self, step: Step, batch: Tensor) -> None:
        fixed = batch.to(self._device, copy=True)
        # Graphs run one at a time, so they share scratch memory. It dies with the last of them.
        pool = next((graph.pool() for _, graph in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Libraries set themselves up for a stream on first use, which cannot be captured.
            # This is the real step, so it writes only the KV that the replay will write again.
            step(fixed)
            try:
                # By default, CUDA work on the program's other threads would spoil the capture.
                with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
                    step(fixed)
            except RuntimeError as error:
                # The failed graph shared memory with the others.
                self.clear()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self.enabled = False
                reason = str(error).partition("\n")[0]
                logging.getLogger("untuned").warning(
                    f"CUDA graphs do not work here ({reason}). Decoding more slowly without them."
                )
                return
        self._graphs[batch.shape] = fixed, graph
