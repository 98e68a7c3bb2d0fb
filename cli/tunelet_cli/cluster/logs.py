"""`tunelet logs`: prints a job's log."""

from tunelet import Client
from tunelet_cli.terminal import printable


def show(client: Client, name: str, node: int | None, previous: bool) -> None:
    """Prints the log of the newest attempt that has one. `previous` skips the current attempt."""
    print(printable(client.logs(name, node=node, previous=previous)), end="")


def follow(client: Client, name: str, node: int | None) -> None:
    """Streams the log until the job has finished and its containers have ended."""
    for line in client.follow_logs(name, node=node):
        print(printable(line), flush=True)
