"""The reason for which a registry's or the Hub's answer fails a push."""

from tunelet_api.reasons import Reason


def reason_for(status: int) -> Reason:
    """Classifies an HTTP status code that is not a success."""
    if status in (401, 403):
        return Reason.PUBLISH_DENIED
    if status in (408, 429) or status >= 500:
        return Reason.PUBLISH_UNAVAILABLE
    return Reason.PUBLISH_REFUSED
