"""The kinds of `kinds.py` as pydantic field types."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetPydanticSchema

from profiler.core import kinds


class Data(BaseModel):
    """The base of the models that are stored."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def read_as(kind: kinds.Kind) -> GetPydanticSchema:
    validator = BeforeValidator(kind.parse)
    return GetPydanticSchema(validator.__get_pydantic_core_schema__, lambda *_: kind.schema())


Count = Annotated[int, read_as(kinds.COUNT)]
Seconds = Annotated[float, read_as(kinds.SECONDS)]
Release = Annotated[str, read_as(kinds.RELEASE)]
