"""The errors that the client raises."""

from tunelet_api.scores import Scores


class UserError(Exception):
    """An error that the user can fix, and the base of the others. The commands print it without a traceback."""


class UnreachableError(UserError):
    """The request failed for a reason that may be transient, so a retry may help."""


class ForbiddenError(UserError):
    """RBAC does not allow the request."""


class NotFoundError(UserError):
    """The object does not exist, or its resource type does not."""


class JobFailedError(UserError):
    """The job has failed. `reason` is one of docs/failure-modes.md, and `scores` are those that it reached, if any."""

    def __init__(self, reason: str, message: str, scores: Scores) -> None:
        super().__init__(reason, message, scores)
        self.reason = reason
        self.message = message
        self.scores = scores

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"
