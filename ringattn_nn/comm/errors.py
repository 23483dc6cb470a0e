"""What can go wrong between ranks."""


class CommunicationError(RuntimeError):
    """An exchange failed or took too long. The group cannot be used afterwards."""


class LaunchError(RuntimeError):
    """The ranks cannot be brought together. The message says what to set or install."""


class RankMismatchError(ValueError):
    """The ranks of a group were given different jobs. All of them raise it, with the same message."""
