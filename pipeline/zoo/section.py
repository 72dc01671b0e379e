"""What every mapping of the zoo has in common."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    # The key that a bare value stands for: `architecture: nets.py:Net` is `{factory: nets.py:Net}`.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item for key, item in value.items() if item is not None or key not in cls.model_fields
            }
        if cls.shorthand and value is not None and not isinstance(value, cls):
            return {cls.shorthand: value}
        return value
