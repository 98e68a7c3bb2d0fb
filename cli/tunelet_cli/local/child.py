"""The process behind `tunelet.run`. Its arguments are a job manifest, a file for the outcome, and `cpu` or `any`."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure, Outcome
from tunelet_api.spec import FineTuneJob
from tunelet_cli.extras import require_trainer_extra
from tunelet_cli.manifest import UserError, require_output
from tunelet_cli.terminal import start_logging


def _stop_with_parent() -> None:
    """Stops the job as a closed terminal does, once the parent has died and the standard input with it."""
    os.read(sys.stdin.fileno(), 1)
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    os.kill(os.getpid(), signal.SIGTERM if is_ignored else signal.SIGHUP)


def main() -> None:
    manifest, outcome_file, device = sys.argv[1:]
    start_logging()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    job = FineTuneJob.model_validate(json.loads(Path(manifest).read_bytes()))
    try:
        require_output(Path(job.metadata.name), job.spec)
        require_trainer_extra()
    except UserError as error:
        outcome = Outcome(failure=Failure(reason=Reason.INVALID_SPEC, message=str(error)))
    else:
        from tunelet_cli.local.run import train

        outcome, _ = train(job, Path.cwd(), cpu=device == "cpu")
    if Path(outcome_file).parent.exists():
        Path(outcome_file).write_text(outcome.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
