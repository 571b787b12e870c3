"""Check a user's mapping against a model, and word every mistake as a Problem."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..errors import InputError, Problem, nearest
from .field_types import plain_key


class UserModel(BaseModel):
    """A mapping that users write. Keys may be in any letter case, and null means "not given"."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _plain_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = field_names(cls)
        if given.keys() <= known and None not in given.values():
            return given
        plain = {}
        for key, value in given.items():
            name = key if key in known or plain_key(key) not in known else plain_key(key)
            if name in plain:
                raise ValueError(f"has the duplicate key {name!r}; keep one of them")
            plain[name] = value
        return {key: value for key, value in plain.items() if value is not None or key not in known}


ModelT = TypeVar("ModelT", bound=BaseModel)


@functools.cache
def field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(model.model_fields)


def validate(model: type[ModelT], given: Any, place: str) -> ModelT:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InputError(*(_problem(model, each, place) for each in error.errors())) from None


def _problem(model: type[BaseModel], error: Mapping[str, Any], place: str) -> Problem:
    """Reword one of pydantic's errors as a place, a cause and a fix."""
    if location := error["loc"]:
        place += ", " + ".".join(map(str, location))
    if error["type"] == "missing":
        return Problem(place, "is missing.", f"add {location[-1]!r} with a value.")
    if error["type"] == "extra_forbidden":
        for key in location[:-1]:
            if key in model.model_fields:
                model = _model_in(model.model_fields[key].annotation) or model
        similar = nearest(str(location[-1]), field_names(model))
        return Problem(place, "is an unknown key.", f"remove it, or did you mean {similar!r}?")
    expectation = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        expectation = "should be a mapping of keys to values"
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return Problem(place, f"{expectation}.")
    if error["input"] in (None, ""):
        return Problem(place, "is blank.", f"blank is never read as zero; it {expectation}.")
    return Problem(place, f"is {str(error['input'])[:80]!r}.", f"it {expectation}.")


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """Find the model inside an annotation such as `dict[str, Workload] | None`."""
    if not get_args(annotation) and isinstance(annotation, type):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(_model_in, get_args(annotation))), None)
