"""Tunelet from Python: build a job, and run it on a cluster or on this machine. See docs/python.md."""

from tunelet.client import Client
from tunelet.errors import ForbiddenError, JobFailedError, NotFoundError, UnreachableError, UserError
from tunelet.job import FineTuneJob
from tunelet.local import run

__all__ = [
    "Client",
    "FineTuneJob",
    "ForbiddenError",
    "JobFailedError",
    "NotFoundError",
    "UnreachableError",
    "UserError",
    "run",
]
