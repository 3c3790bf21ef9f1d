"""The settings as a pydantic model, so that they are checked and described like other sections."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field, create_model

from profiler.core.fields import Data, read_as
from profiler.core.settings import Settings

_FIELDS: dict[str, Any] = {
    each.name: (
        Annotated[object, read_as(each.metadata["kind"])] | None,
        Field(None, description=each.metadata["description"]),
    )
    for each in fields(Settings)
}

SettingsForm = create_model("SettingsForm", __base__=Data, **_FIELDS)
