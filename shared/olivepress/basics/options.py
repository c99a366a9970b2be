"""Check options against a pydantic model, and say what is wrong in one sentence."""

from typing import Any

from olivepress.basics.errors import UsageError, nearest


def validated[T](model: type[T], given: dict[str, Any], where: str = "") -> T:
    import pydantic

    try:
        return model(**given)
    except pydantic.ValidationError as error:
        problem = min(error.errors(), key=lambda own: own["type"] != "extra_forbidden")
        key, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "extra_forbidden":
            raise UsageError(f"{where}unknown key {key!r}. {nearest(key, model.model_fields)}") from None  # type: ignore[attr-defined]
        raise UsageError(f"{where}{key}{': ' * bool(key)}{message}.") from None
