"""Files in the worker's own folder."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantd._errors import Error


def save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file({name: one.cpu().contiguous() for name, one in tensors.items()}, path, metadata)
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot write in {path.parent.parent}: {error}; set TMPDIR") from error
