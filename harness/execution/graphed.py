"""A whole step in one real CUDA graph. `tape.Replay` is its stand-in on a CPU."""

from typing import Any

import torch

from harness.execution.tape import Replay

_WARM_UP_CALLS = 2


class GraphReplay(Replay):
    def _record(self) -> dict[str, Any]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self._instance.step(self._staged)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            return self._instance.step(self._staged)

    def _replay(self) -> None:
        self._graph.replay()
