from collections.abc import Iterator

from ...environment.facts import Environment
from ...model.report import Finding
from ..rule import Family, Rule
from .fault import Fault, Remedy, error_if, found, sign

RULE = Rule(
    id="gpu-unsupported",
    family=Family.ENVIRONMENT,
    summary="The GPU is too old for Triton, or this build of torch has no code for it.",
    why="""
        Inductor refuses NVIDIA GPUs below compute capability 7.0. Each build of torch also holds kernels for only
        some architectures, and needs a driver as new as its CUDA.
    """,
    remedy="""
        On an old GPU, run uncompiled or with `backend="aot_eager"`. Otherwise install a build of torch that lists
        the GPU in `torch.cuda.get_arch_list()`, or update the driver.
    """,
    bad="RuntimeError: Found Tesla P100 which is too old to be supported by the triton GPU compiler",
    good="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
)

_OLDEST_CAPABILITY = 70


def _inspect(environment: Environment) -> Iterator[Finding]:
    gpus = environment.gpus or ()
    old = [gpu for gpu in gpus if gpu.capability and gpu.capability < _OLDEST_CAPABILITY]
    for gpu in old:
        evidence = "its compute capability is {}.{}, and Triton needs 7.0".format(*divmod(gpu.capability or 0, 10))
        message = f"the {gpu.name} is too old for Triton"
        yield found(RULE, message, _without_triton(environment), evidence, severity=error_if(len(old) == len(gpus)))


def _without_triton(environment: Environment) -> Remedy:
    return Remedy('No package fixes this. Run uncompiled, compile with `backend="aot_eager"`, or use a newer GPU.')


def _other_build(environment: Environment) -> Remedy:
    return Remedy(
        "Install a build of torch that lists this GPU in `torch.cuda.get_arch_list()`, and rebuild extensions."
    )


def _driver(environment: Environment) -> Remedy:
    return Remedy("Update the driver, or install a build of torch for the CUDA release that `nvidia-smi` shows.")


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "too old to be supported",
            "too old to be supported by the triton",
            "the GPU is too old for Triton, which needs compute capability 7.0",
            _without_triton,
        ),
        sign(
            RULE,
            "not compatible with the current",
            r"capability (sm_\d+) is not compatible with the current PyTorch",
            "this build of torch has no code for the GPU, which is `{0}`",
            _other_build,
        ),
        sign(
            RULE,
            "no kernel image",
            "no kernel image is available",
            "torch or an extension was built without code for this GPU",
            _other_build,
        ),
        sign(
            RULE,
            "driver on your system",
            "NVIDIA driver on your system is too old",
            "the driver is older than the CUDA that torch was built with",
            _driver,
        ),
    ),
)
