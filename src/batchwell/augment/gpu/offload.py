"""What a loader with `transform_on=` gets from `augment`: the workers' part and the trainer's."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from batchwell.augment.gpu import nvjpeg
from batchwell.augment.gpu.deferral import GpuDeferral
from batchwell.augment.gpu.finisher import GpuFinisher
from batchwell.base.errors import warn
from batchwell.base.offload import Refusal, Stream

_NO_ENGINES = (nvjpeg.Status.ARCH_MISMATCH, nvjpeg.Status.IMPLEMENTATION_NOT_SUPPORTED)


@dataclass(frozen=True, slots=True)
class GpuOffload:
    """A `base.offload.Offload`. Workers get a copy of it."""

    is_required: bool
    uses_engines: bool

    def begin(self, refusal: Refusal | None) -> GpuDeferral:
        """The workers' part, for one batch."""
        return GpuDeferral(self.is_required, self.uses_engines, refusal)

    def finisher(self, stream: Stream) -> GpuFinisher:
        """The trainer's part, for one stream."""
        return GpuFinisher(stream)


@functools.cache
def has_engines(device: torch.device) -> bool:
    """Whether nvJPEG can decode with JPEG engines on `device`, whose CUDA context the thread must have."""
    try:
        nvjpeg.Decoder().close()
    except nvjpeg.NvjpegError as error:
        if error.status == nvjpeg.Status.ALLOCATOR_FAILURE:
            raise  # memory may be free next time, and chance must not decide how pictures are decoded
        if error.status not in _NO_ENGINES:
            _warn_of_no_decoder(error)
        return False
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # missing, or too old
        _warn_of_no_decoder(error)
        return False
    return True


def _warn_of_no_decoder(error: Exception) -> None:
    cuda_version = torch.version.cuda or ""
    extra = "gpu-cu12" if cuda_version.startswith("12.") else "gpu"
    cause = str(error).partition("\n")[0]
    warn(
        f"nvJPEG cannot be used, so workers decode every picture and the GPU only finishes them: {cause}\n"
        f'It comes with: pip install "batchwell[{extra}]"'
    )
