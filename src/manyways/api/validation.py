"""Argument validation for the public functions: the valid ranges, and a decorator that enforces them."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, ParamSpec, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

from manyways.core.errors import InputError

MAX_TOTAL_EPISODES = 1_000_000

EpisodeCount = Annotated[int, Field(ge=2, le=100_000)]  # a confidence interval needs two episodes
EpisodeBudget = Annotated[int, Field(ge=1, le=MAX_TOTAL_EPISODES)]
GameCount = Annotated[int, Field(ge=2, le=MAX_TOTAL_EPISODES)]
LatentCount = Annotated[int, Field(ge=1, le=1024)]
MemberCount = Annotated[int, Field(ge=1, le=256)]
QualityFloor = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, le=2**63)]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def validate_arguments(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Apply `pydantic.validate_call`, and raise its first error as an `InputError` that names the argument."""
    validated_function = validate_call(config=ConfigDict(arbitrary_types_allowed=True, defer_build=True))(function)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        signature.bind(*args, **kwargs)  # a missing or surplus argument stays a TypeError
        try:
            return validated_function(*args, **kwargs)
        except ValidationError as error:
            if error.title != function.__name__:  # raised by a model inside `function`
                raise
            details = error.errors()[0]
            location = details["loc"][0]
            name = list(signature.parameters)[location] if isinstance(location, int) else location
            if details["type"] == "extra_forbidden":
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}") from None
            expectation = details["msg"].replace("Input should be", "expected")
            raise InputError(f"Invalid argument {name}: {expectation}; got {details['input']!r:.80}.") from None

    return call_validated
