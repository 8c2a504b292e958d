"""What lets an engine build its models with no GPU: absent packages, and groups of ranks."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import torch
from transformers.utils import import_utils

_KERNELS_AND_MEDIA = "cv2 cutlass quack timm torchaudio torchvision tvm_ffi xgrammar"


class Kernel(MagicMock):
    """Those that run as a model loads only reorder a tensor. This gives it back as it is."""

    def __call__(self, *arguments, **options):
        tensors = filter(torch.is_tensor, [*arguments, *options.values()])
        return next(tensors, self.return_value)


class _Package(types.ModuleType):
    __path__ = ()
    __file__, __version__ = __file__, "3.9.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        # These are derived from, or used in annotations that are evaluated.
        is_class = name in ("Object", "JITFunction", "Autotuner", "KernelInterface")
        value = dict if name == "StructuralTag" else type(name, (), {}) if is_class else Kernel()
        setattr(self, name, value)
        return value


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Package(spec.name)

    def exec_module(self, module):
        pass


def mock_packages(names):
    # transformers remembers its first answer, which must be the true one.
    import_utils.is_torchvision_available()
    sys.meta_path.append(_Finder(f"{_KERNELS_AND_MEDIA} {names}".split()))
    torch.cuda.Event = torch.cuda.Stream = torch.cuda.current_stream = MagicMock


def hopper_has(capability, *_, match_exact=False, **__):
    return capability == 90 if match_exact else capability <= 90


class Group:
    """One rank's view of a process group. Loading weights exchanges nothing."""

    is_first_rank = is_last_rank = True
    cpu_group = device_communicator = None
    unique_name = "group"
    device = torch.device("cpu")

    def __init__(self, rank=0, size=1):
        self.rank = self.rank_in_group = self.local_rank = rank
        self.world_size, self.ranks = size, list(range(size))
        self.device_group = types.SimpleNamespace(size=lambda: size, rank=lambda: rank)

    def all_reduce(self, tensor):
        return tensor
