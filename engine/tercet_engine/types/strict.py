"""The base of every table of settings."""

from typing import get_args

from pydantic import BaseModel, ValidationInfo, field_validator


class StrictNumbers(BaseModel):
    """Refuses a boolean for a number, which pydantic would read as 0 or 1.

    Its own strict mode would also refuse the strings that flags and variables give.
    """

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {int, float} & {kind, *get_args(kind)}:
            raise ValueError("Input should be a number, not a boolean")
        return value
