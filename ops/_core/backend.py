"""Which back end runs a call."""

import contextlib
import enum
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Collection, Iterator
from types import ModuleType

import torch
from torch import Tensor

from . import versions

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# Operators take the back end as a string, so that graphs can store it: a `Kernel`'s value, or one
# of these two forms, which say what `AUTO` stood for when the call was made.
_DEFAULT = "default"
_PREFER = "prefer_"


class Kernel(enum.StrEnum):
    """A back end. `AUTO` is resolved each time an op runs: Triton on a GPU, else PyTorch."""

    AUTO = "auto"
    TRITON = "triton"
    FBGEMM = "fbgemm"
    PYTORCH = "pytorch"
    CUTLASS = "auto"  # TorchEasyRec's name for its fastest kernels


class _Preference(threading.local):
    def __init__(self) -> None:
        self.request = _DEFAULT


Kernel.__module__ = "jagged"  # Saved files and graphs hold this name.
_preference = _Preference()
_AUTO = Kernel.AUTO
_NAMES = tuple(kernel.value for kernel in Kernel)
# Members of TorchEasyRec's and Meta's enums that ask for fast kernels of a kind that we lack
_OTHER_FAST_KERNELS = ("CUTLASS", "CUDA", "CUTEDSL", "TLX", "TRITON_CC")


def _spelled(kernel: Kernel) -> str:
    if isinstance(kernel, enum.Enum):  # Another library's own enum is taken by name.
        name = "auto" if kernel.name in _OTHER_FAST_KERNELS else kernel.name.lower()
    elif isinstance(kernel, str):
        name = kernel
    else:
        raise TypeError(f"kernel must be a jagged.Kernel, got {kernel!r}")
    if name not in _NAMES:
        raise ValueError(f"kernel must be one of {', '.join(_NAMES)}, got {kernel!r}")
    return name


def kernel_name(kernel: Kernel) -> str:
    """Return the string that stands for `kernel` in an operator call."""
    name = "auto" if kernel is _AUTO else _spelled(kernel)
    # A compiled backward is built ahead of time, so the preference goes into the graph, guarded.
    if name == "auto" and torch.compiler.is_dynamo_compiling():
        return _preference.request
    return name


def backward_kernel(kernel: str) -> str:
    """Return the string that makes a backward use this forward's back end, on any thread."""
    if kernel == "auto":
        return _preference.request
    return _PREFER + kernel if kernel in _NAMES else kernel


@contextlib.contextmanager
def use_kernel(kernel: Kernel) -> Iterator[None]:
    """Make `Kernel.AUTO` prefer `kernel` in this thread. Ops that it cannot run use the default.

    >>> with jagged.use_kernel(jagged.Kernel.PYTORCH):
    ...     JaggedTensor.from_lengths(torch.ones(3), [2, 1]).sum().tolist()
    [2.0, 1.0]
    """
    name = _spelled(kernel)
    previous = _preference.request
    _preference.request = _DEFAULT if name == "auto" else _PREFER + name
    try:
        yield
    finally:
        _preference.request = previous


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, on CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def requirement(backend: str) -> str | None:
    """What pip should install for `backend` with this torch and machine; None if nothing fits."""
    release = versions.MADE_FOR[backend].get(versions.TORCH)
    if sys.platform != "linux":
        return None
    if backend == "triton":
        return f"triton=={release}.*" if release else "triton"
    # FBGEMM's CUDA build does not load without NVIDIA's driver.
    package = "fbgemm-gpu" if torch.version.cuda and torch.cuda.is_available() else "fbgemm-gpu-cpu"
    return f"{package}=={release}.*" if release else None


def remedy(backend: str) -> str:
    """Say how to get a `backend` that fits this torch, or why there is none."""
    if wanted := requirement(backend):
        return f"for torch {torch.__version__}, run pip install '{wanted}'"
    name = {"triton": "Triton", "fbgemm": "FBGEMM"}[backend]
    if sys.platform != "linux":
        return f"{name} is built for Linux only"
    major, minor = max(versions.MADE_FOR[backend])
    return f"no {name} is known for torch {torch.__version__}; the last is for {major}.{minor}"


@functools.cache
def load_error(backend: str) -> str | None:
    """Import the package behind `backend` once; return why that failed, or None."""
    if backend == "pytorch":
        return None
    package = {"triton": "triton", "fbgemm": "fbgemm_gpu"}[backend]
    try:
        importlib.import_module(package)
    except Exception as error:  # A build for another torch fails in many ways.
        return f"{package} did not load ({type(error).__name__}: {error}); {remedy(backend)}"
    return None


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    """Why Triton, though it loads, cannot run kernels on this GPU; or None."""
    if torch.version.hip:  # Its devices call themselves "cuda" too.
        return "jagged's Triton kernels need an NVIDIA GPU, and this torch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"jagged's Triton kernels need compute capability 8.0 or more, got {major}.{minor}"
    try:  # This builds Triton's C module, unless its cache has that.
        _ = importlib.import_module("triton.runtime").driver.active
    except Exception as error:
        return (
            f"Triton did not start ({type(error).__name__}: {error}); "
            "it needs a C compiler, Python's headers and NVIDIA's driver"
        )
    return None


def obstacle(backend: str, device: torch.device) -> str | None:
    """What about this installation or machine keeps `backend` from running on `device`, or None."""
    if error := load_error(backend):
        return error
    if backend == "triton" and device.type == "cuda" and not interpreting():
        return _triton_obstacle(device)
    return None


@functools.cache
def _warn_once(backend: str, message: str) -> None:
    instead = "PyTorch is" if backend == "triton" else "Other back ends are"
    warnings.warn(f"{message}. {instead} used instead.", RuntimeWarning, stacklevel=2)


class Backends:
    """The implementations of one primitive: `_triton/<module>.py` and its like.

    `triton` and `fbgemm` list the dtypes that each takes: None for all, none if it lacks the
    primitive. PyTorch takes everything.
    """

    def __init__(
        self,
        module: str,
        *,
        triton: Collection[torch.dtype] | None = FLOATS,
        fbgemm: Collection[torch.dtype] | None = (),
    ) -> None:
        self._module = module
        self._dtypes = {"triton": triton, "fbgemm": fbgemm, "pytorch": None}
        self._chosen: dict[tuple[str, torch.device, torch.dtype], ModuleType] = {}

    def choose(self, kernel: str, like: Tensor) -> ModuleType:
        """Return the module that runs this primitive on tensors of `like`'s device and dtype."""
        key = (_preference.request if kernel == "auto" else kernel, like.device, like.dtype)
        module = self._chosen.get(key)
        if module is None:
            name = f"jagged.ops._{self._resolve(*key)}.{self._module}"
            module = self._chosen[key] = importlib.import_module(name)
        return module

    def compiles(self, kernel: str, like: Tensor) -> bool:
        """Whether `choose` gives Triton."""
        return self.choose(kernel, like).__package__ == "jagged.ops._triton"

    def _resolve(self, request: str, device: torch.device, dtype: torch.dtype) -> str:
        if request in self._dtypes:
            reason = self._refusal(request, device, dtype) or obstacle(request, device)
            if reason:
                raise ValueError(f"kernel=Kernel.{request.upper()} cannot run this call: {reason}")
            return request
        wishes = ["triton"] if device.type == "cuda" else []
        if request != _DEFAULT:
            wishes.insert(0, request.removeprefix(_PREFER))
        for backend in wishes:
            if backend not in self._dtypes:
                raise ValueError(f"kernel must be one of {', '.join(_NAMES)}, got {request!r}")
            if self._refusal(backend, device, dtype):
                continue
            error = obstacle(backend, device)
            if error is None:
                return backend
            _warn_once(backend, error)
        return "pytorch"

    def _refusal(self, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
        dtypes = self._dtypes[backend]
        if dtypes is not None and not dtypes:
            return f"it has no {self._module} operator"
        if dtypes is not None and dtype not in dtypes:
            return f"it takes {', '.join(map(str, dtypes))}, got {dtype}"
        if backend == "triton" and interpreting():
            if dtypes is not None and dtype == torch.bfloat16:
                return "Triton's interpreter computes wrongly in torch.bfloat16"
        elif backend == "triton" and device.type != "cuda":
            return f"it needs CUDA tensors or TRITON_INTERPRET=1, got tensors on {device}"
        if backend == "fbgemm" and device.type != "cpu" and load_error(backend) is None:
            if device.type != "cuda" or not torch._C._dispatch_has_kernel_for_dispatch_key(
                "fbgemm::asynchronous_complete_cumsum", "CUDA"
            ):
                return f"this FBGEMM has no kernels for {device}; {remedy(backend)}"
        return None
