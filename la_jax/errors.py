"""The errors that users may see. Each message is one line with the cause and the remedy."""

from typing import TypeVar

Value = TypeVar("Value")


class LaJaxError(Exception):
    """Bad input or a missing resource, as opposed to a bug."""


class CheckpointError(LaJaxError):
    """A model that cannot be found, fetched or read."""


class ImageError(LaJaxError):
    """An image that cannot be read, or is past a limit."""


class PromptError(LaJaxError):
    """A query that is empty, or does not fit the context."""


class OptionError(LaJaxError, ValueError):
    """A setting outside its range."""


class EditError(LaJaxError):
    """A change to the model that could not take effect in the way it was made."""


class DatasetError(LaJaxError):
    """Annotations or predictions that cannot be used."""


class TrainingError(LaJaxError):
    """A run that cannot start or go on."""


class OutputError(LaJaxError):
    """A place that cannot be written to."""


def or_raise(answer: Value | LaJaxError) -> Value:
    """For what `ask_many` yields."""
    if isinstance(answer, LaJaxError):
        raise answer
    return answer


def is_out_of_memory(error: Exception) -> bool:
    """In Python's words, in XLA's, or in the kernels'. JAX raises either of two classes."""
    said = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError) or (said and isinstance(error, RuntimeError | ValueError))


def install_extra(name: str) -> str:
    """The remedy for a missing optional package."""
    return f'install the {name} extra (in the clone: pip install ".[{name}]")'
