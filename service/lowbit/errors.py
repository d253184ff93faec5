"""The errors that lowbit raises on purpose. A message is one sentence naming the cause and the fix."""


class LowbitError(Exception):
    """Base class of every error that lowbit raises on purpose."""

    code = "error"
    """A stable name for the kind of error; HTTP replies carry it."""


class InvalidInputError(LowbitError, ValueError):
    """An argument, option or tensor is wrong."""

    code = "invalid_input"


class OptionError(InvalidInputError):
    """A compile option is wrong. The message's first word is its name, which a command prints as a flag."""


class ModelError(InvalidInputError):
    """The source model cannot be read or compiled."""

    code = "invalid_model"


class BundleError(InvalidInputError):
    """A bundle is missing, damaged or of a newer format."""

    code = "invalid_bundle"


class InferenceError(InvalidInputError):
    """The inputs fit the model's signature but an operator refused them, as for an index out of range."""

    code = "inference_failed"
