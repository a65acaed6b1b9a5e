"""Which Ultralytics tridet knows, and telling its code from a user's."""

RELEASE = "Ultralytics 8.4"


def is_ultralytics(definition: object) -> bool:
    """Whether a class or a function was defined by Ultralytics."""
    return str(getattr(definition, "__module__", "")).startswith("ultralytics.")
