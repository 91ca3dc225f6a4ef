"""`tapconv info`: what this build can run on this machine."""

import platform

import torch

import tapconv
from tapconv._measure import device_name
from tapconv.backends import native


def show() -> None:
    cpu = torch.device("cpu")
    best, *others = native.kernel_names(cpu)
    architectures = native.cuda_architectures()
    facts = {
        "tapconv": f"{tapconv.__version__}, with PyTorch {torch.__version__} on Python {platform.python_version()}",
        "Back ends": "cpu, cuda" if architectures else "cpu",
        "CPU": f"{device_name(cpu)}, {torch.get_num_threads()} threads",
        "Instruction set": f"{best} (also {', '.join(others)})" if others else best,
        "GPU architectures": ", ".join(architectures) or "none: this build was made without nvcc",
    }
    gpus = {f"GPU {index}": _describe_gpu(index) for index in range(torch.cuda.device_count())}
    for label, fact in (facts | (gpus or {"GPU": "none that PyTorch can use"})).items():
        print(f"{label:<19}{fact}")


def _describe_gpu(index: int) -> str:
    device = torch.device("cuda", index)
    major, minor = torch.cuda.get_device_capability(device)
    try:
        pipelines = dict.fromkeys(name.partition("/")[0] for name in native.kernel_names(device))
        support = f"pipelines {', '.join(pipelines)}" if pipelines else "not supported by this build"
    except (RuntimeError, ValueError) as error:
        support = f"unusable: {error}"
    return f"{device_name(device)}, compute capability {major}.{minor}, {support}"
