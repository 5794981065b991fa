"""The one error that users are meant to see."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the mend."""
