"""The post-grad passes of one model, in order, as the one custom pass that Inductor takes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import fx

from quantcheck.reference_impl.passes.inference.attention_fusion import AttnFusionPass
from quantcheck.reference_impl.passes.inference.base import InductorPass
from quantcheck.reference_impl.passes.inference.noop import NoOpEliminationPass
from quantcheck.reference_impl.passes.inference.quant_fusion import (
    ActivationQuantFusionPass,
    NormQuantFusionPass,
)


@dataclass(frozen=True, kw_only=True)
class PassConfig:
    eliminate_noops: bool = True
    fuse_attention_quant: bool = False
    fuse_norm_quant: bool = False
    fuse_activation_quant: bool = False
    dump_to: str | Path | None = None  # a folder, for each graph before and after each pass


class PostGradPassManager(InductorPass):
    """Use it as `torch.compile(model, options=manager.options)`.

    `layers` gives each attention layer's backend. `matches` and `misses` cover every graph so far.
    """

    def __init__(self, config: PassConfig, layers: Mapping[str, str] | None = None) -> None:
        if config.fuse_attention_quant and not layers:
            raise ValueError("fuse_attention_quant needs the attention layers and their backends")
        self.config = config
        self.passes: list[InductorPass] = [NoOpEliminationPass()] if config.eliminate_noops else []
        if config.fuse_norm_quant:
            self.passes.append(NormQuantFusionPass())
        if config.fuse_activation_quant:
            self.passes.append(ActivationQuantFusionPass())
        if config.fuse_attention_quant and layers:
            self.passes.append(AttnFusionPass(layers))
        self.matches: list[dict[str, int]] = []  # for each graph, by pass
        self.misses: list[str] = []

    @property
    def options(self) -> dict[str, object]:
        return {"post_grad_custom_post_pass": self}

    def add(self, extra: InductorPass) -> None:
        if not isinstance(extra, InductorPass):
            raise TypeError(f"a pass must be an InductorPass, which has a cache key, not {extra!r}")
        self.passes.append(extra)

    def apply(self, graph: fx.Graph) -> int:
        folder, counts = self._dump_folder(), dict[str, int]()
        for position, each in enumerate(self.passes):
            name = type(each).__name__
            _dump(graph, folder, f"{position}-{name}-1-before")
            counts[name] = counts.get(name, 0) + each(graph)
            graph.eliminate_dead_code()
            _dump(graph, folder, f"{position}-{name}-2-after")
            misses: Sequence[str] = getattr(each, "misses", ())
            self.misses += [miss for miss in misses if miss not in self.misses]
        graph.lint()
        self.matches.append(counts)
        return sum(counts.values())

    def uuid(self) -> str | None:
        """None while dumping, since a cached graph would leave nothing to dump."""
        uncached = self.config.dump_to is not None or any(p.uuid() is None for p in self.passes)
        return None if uncached else super().uuid()

    def settings(self) -> dict[str, object]:
        return {"config": self.config, "passes": [each.uuid() for each in self.passes]}

    def _dump_folder(self) -> Path | None:
        """A new one for each graph, whoever has dumped there before."""
        if self.config.dump_to is None:
            return None
        for number in itertools.count():
            folder = Path(self.config.dump_to) / f"graph-{number}"
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                if not folder.exists():
                    raise
            else:
                break
        return folder


def _dump(graph: fx.Graph, folder: Path | None, name: str) -> None:
    if folder is not None:
        (folder / f"{name}.py").write_text(graph.python_code("self", verbose=True).src)
