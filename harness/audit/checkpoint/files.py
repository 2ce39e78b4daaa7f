"""A checkpoint's folder: its configuration, and its tensors across their shards."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from quantcheck.harness.audit.extras import library
from quantcheck.harness.results.limits import read_json
from quantcheck.harness.spec.errors import UsageError

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class Entry(NamedTuple):
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def folder_of(source: str, *, weights: bool) -> Path:
    """Of a folder, one of its files, or a name on the hub. No code is downloaded."""
    if (path := Path(source).expanduser()).exists():
        return path if path.is_dir() else path.parent
    if path.is_absolute() or source.startswith(".") or source.count("/") > 1:
        raise UsageError(f"there is no folder {source}")
    patterns = ["*config.json", *[_INDEX, "model*.safetensors"] * weights]
    try:
        return Path(library("huggingface_hub").snapshot_download(source, allow_patterns=patterns))
    except Exception as error:  # the hub's own have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"{source} is no folder, and the hub did not give it: {cause}") from None


def quantization_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    for part in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and isinstance(found := part.get(key), dict):
                return found
    found = read_json(folder / "hf_quant_config.json").get("quantization")
    return {"quant_method": "modelopt", **found} if isinstance(found, dict) else {}


def shard_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        places = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
            raise UsageError(f"{folder / _INDEX} has no `weight_map` of file names")
        names = sorted({Path(name).name for name in places.values()})
    else:
        found = sorted(path.name for path in folder.glob("*.safetensors"))
        names = [_SINGLE] if _SINGLE in found else found
        # Without an index, their names say how many there are.
        stem, _, total = next(iter(names), "").removesuffix(".safetensors").rpartition("-of-")
        if stem and total.isdecimal() and len(total) <= 6:
            start = stem.rpartition("-")[0]
            numbers = (f"{n:0{len(total)}}" for n in range(1, int(total) + 1))
            names = [f"{start}-{number}-of-{total}.safetensors" for number in numbers]
    if lacking := [name for name in names if not (folder / name).is_file()]:
        more = f", and {len(lacking) - 1} more of its {len(names)}" * (len(lacking) > 1)
        raise UsageError(f"{folder} lacks the shard {lacking[0]}{more}")
    return [folder / name for name in names]


class Tensors:
    """A file is open only while it is read, so that what was read leaves memory again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[str, Entry]()
        for path in shard_files(folder):
            with self._opened(path) as file:
                for name in file.keys():  # noqa: SIM118  (it is no mapping)
                    part = file.get_slice(name)
                    self.entries[name] = Entry(path, part.get_dtype(), tuple(part.get_shape()))
        if not self.entries:
            raise UsageError(f"{folder} holds no tensor in a .safetensors file")
        listed = read_json(folder / _INDEX).get("weight_map", {})
        if lacking := [name for name in listed if name not in self.entries]:
            raise UsageError(f"{folder / _INDEX} lists {lacking[0]}, which no shard has")

    def read(self, name: str, *index: int | slice) -> Tensor:
        with self._opened(self.entries[name].file) as file:
            tensor: Tensor = file.get_slice(name)[index] if index else file.get_tensor(name)
        return tensor

    def _opened(self, path: Path) -> Any:
        safetensors = library("safetensors")
        try:
            return safetensors.safe_open(path, framework="pt")
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{path} is damaged or cut short: {error}") from None
