"""Errors and warnings. Every error derives from :class:`CaptumGraphError`."""


class CaptumGraphError(Exception):
    """Base of the errors that this library raises."""


class InputError(CaptumGraphError, ValueError):
    """A graph, an argument or a saved file is not what the call needs."""


class BindingError(CaptumGraphError, TypeError):
    """The model's parameters cannot be filled from the graph."""


class UnsupportedModelError(CaptumGraphError, RuntimeError):
    """The method would give wrong scores on this model."""


class TooLargeError(CaptumGraphError, MemoryError):
    """An example or the result would not fit in memory."""


class NotFittedError(CaptumGraphError, RuntimeError):
    """A learned explainer was used before ``fit`` or ``load``."""


class CaptumGraphWarning(UserWarning):
    """Something about the model or the input deserves a look."""


class SlowPathWarning(CaptumGraphWarning):
    """A self-check failed, so a slower path that is right was taken."""
