"""The base of every value that is stored, or sent to another process, as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that is validated when it is read back."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True)

    def as_json(self) -> dict[str, Any]:
        """Return the record as plain values that `json.dumps` accepts."""
        return self.model_dump(mode="json", by_alias=True)
