"""`tapconv info`: what this build can run on this machine."""

import platform
import warnings

import torch

import tapconv
from tapconv import _core, _settings
from tapconv._backends import native
from tapconv._testing.measure import device_name


def show() -> None:
    cpu = torch.device("cpu")
    best, *others = native.kernel_names(cpu)
    architectures = _core.cuda_architectures()
    facts = {
        "tapconv": f"{tapconv.__version__}, with PyTorch {torch.__version__} on Python {platform.python_version()}",
        "CPU": f"{device_name(cpu)}, {torch.get_num_threads()} threads",
        "Instruction set": f"{best} (also {', '.join(others)})" if others else best,
        "GPU architectures": ", ".join(architectures) or "none: this build was made without nvcc",
    }
    gpus = {f"GPU {index}": _describe_gpu(index) for index in range(torch.cuda.device_count())}
    facts |= gpus or {"GPU": "none that PyTorch can use"}
    facts["Metal"] = "kernels for Apple GPUs that have been run only in emulation; each is checked on its first use"
    devices = ["cpu", *(f"cuda:{index}" for index in range(len(gpus))), *["mps"] * torch.backends.mps.is_available()]
    facts |= {f"Back end, {device}": _describe_backend(device) for device in devices}
    facts["Attention"] = _settings.attn_backend.get()
    for label, fact in facts.items():
        print(f"{label:<19}{fact}")


def _describe_backend(device: str) -> str:
    try:
        with warnings.catch_warnings(record=True) as reasons:
            warnings.simplefilter("always", UserWarning)
            name = tapconv.conv_backend(device)
    except RuntimeError as error:
        return f"none: {error}"
    return name + "".join(f" ({reason.message})" for reason in reasons)


def _describe_gpu(index: int) -> str:
    device = torch.device("cuda", index)
    major, minor = torch.cuda.get_device_capability(device)
    try:
        pipelines = dict.fromkeys(name.partition("/")[0] for name in native.kernel_names(device))
        support = f"pipelines {', '.join(pipelines)}" if pipelines else "not supported by this build"
    except (RuntimeError, ValueError) as error:
        support = f"unusable: {error}"
    return f"{device_name(device)}, compute capability {major}.{minor}, {support}"
