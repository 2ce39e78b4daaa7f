"""`python -m benchmarks.checkpoint_memory`: what `quantcheck audit` needs for a stored checkpoint.

It writes made-up FP8 checkpoints with few and with many layers of one size, and audits each.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

_SHAPE, _BLOCK = (4096, 2048), 128
_LAYERS = (1, 16, 160)  # the last is ten times the size of SmolLM2-135M
_IN_A_SHARD = 16


def write(folder: Path, layers: int) -> None:
    for name in ("original", "fp8"):
        (folder / name).mkdir()
    config = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    (folder / "fp8/config.json").write_text(json.dumps({"quantization_config": config}))
    for start in range(0, layers, _IN_A_SHARD):
        original, quantised = {}, {}
        for index in range(start, min(start + _IN_A_SHARD, layers)):
            weight = original[name := f"layers.{index}.proj.weight"] = torch.randn(
                _SHAPE
            ).bfloat16()
            blocks = weight.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
            scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
            quantised[name] = (blocks / scales).to(torch.float8_e4m3fn).view(_SHAPE)
            quantised[f"{name}_scale_inv"] = scales.squeeze()
        save_file(original, folder / f"original/{start}.safetensors")
        save_file(quantised, folder / f"fp8/{start}.safetensors")


def main() -> None:
    print(f"The largest tensor has {2 * _SHAPE[0] * _SHAPE[1] / 1e6:.0f} MB in the original.")
    for layers in _LAYERS:
        with tempfile.TemporaryDirectory() as name:
            # In a process of its own, since a child's peak begins at its parent's.
            subprocess.run([sys.executable, "-m", __spec__.name, name, str(layers)], check=True)
            flags = [f"{name}/fp8", "--original", f"{name}/original", "--out", f"{name}/out"]
            started, quiet = time.perf_counter(), subprocess.DEVNULL
            command = [sys.executable, "-m", "quantcheck", "audit", *flags]
            _, status, usage = os.wait4(
                subprocess.Popen(command, stdout=quiet, stderr=quiet).pid, 0
            )
            if status:
                sys.exit(f"the audit failed: {' '.join(command)}")
            print(
                f"{layers * _SHAPE[0] * _SHAPE[1] / 1e6:.0f} million weights: "
                f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
