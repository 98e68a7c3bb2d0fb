"""Whether the libraries of the GPU kernels are installed. Asking imports neither, since that takes seconds."""

from importlib.metadata import distributions


def has_triton() -> bool:
    """Returns whether Triton is installed. It comes with torch's CUDA build."""
    return any(distributions(name="triton"))


def has_liger() -> bool:
    """Returns whether liger-kernel is installed, as it is in the CUDA images."""
    return any(distributions(name="liger-kernel"))
