"""What emvb raises and warns."""


class InputError(ValueError):
    """The data, spec or options cannot be used. The message names the cause and the remedy."""


class EmvbWarning(UserWarning):
    """Something about a result that its reader should know."""
