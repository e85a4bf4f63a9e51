"""Options for devices, threads and trusted types. None of them is stored with a model."""

import re
from typing import Literal

from pydantic import Field, field_validator

from tempreg.settings.base import OneOrMany, Settings


class RuntimeOptions(Settings):
    """The hardware and the code to use."""

    device: str = Field("auto", description="Where to compute: auto, cpu, cuda or cuda:N.")
    threads: int | None = Field(
        None, ge=1, le=1024, description="Threads to use. By default, one for each core allowed."
    )
    engine: Literal["local", "ray"] = Field(
        "local",
        description="local uses this machine, and ray spreads the periods over the cluster that "
        "RAY_ADDRESS names.",
    )
    precision: Literal["auto", "full"] = Field(
        "auto",
        description="auto encodes with 16-bit products where they are faster; full uses float32.",
    )
    batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens encoded at once. By default a few hundred, or 32,768 on a GPU.",
    )
    allow_types: OneOrMany[str] = Field(
        (),
        description="Types, modules or packages that your own estimator may load from the "
        "registry, such as xgboost. The variable TEMPREG_ALLOW_TYPES does the same.",
    )

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError("use auto, cpu, cuda or cuda:N")
        return device
