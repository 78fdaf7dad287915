"""Ends a run that is terminated or fails with a failing status, and one line that says why."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lit_shift.cli import failures, run_folders
from lit_shift.training.callbacks.divergence import DivergenceError
from lit_shift.training.workarounds import private
from lit_shift.training.workarounds.signals import SIGTERM_STATUS


def _cause_of(error: BaseException) -> str | None:
    if isinstance(error, DivergenceError | MisconfigurationException):
        return str(error)
    if isinstance(error, ProcessRaisedException):
        return str(error).strip()  # a spawned process's traceback
    if isinstance(error, RuntimeError) and str(error).startswith("Error(s) in loading state_dict"):
        fault = str(error).splitlines()[1].strip()
        return f"the checkpoint is of another model than the settings describe: {fault:.160}"
    return failures.cause_of(error)


class Supervisor:
    def __init__(self) -> None:
        self.trainer: Trainer | None = None
        self.terminated = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        owns_signals = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, self._on_sigterm) if owns_signals else None
        try:
            yield
        except (Exception, SIGTERMException) as error:
            # SIGTERM may also end the loader's workers or the other ranks, which raises here.
            if (
                self.terminated
                or isinstance(error, SIGTERMException)
                or (isinstance(error, ProcessExitedException) and error.exit_code == SIGTERM_STATUS)
            ):
                self._exit("stopped by SIGTERM", SIGTERM_STATUS, on_every_rank=True)
            if cause := _cause_of(error):
                self._exit(cause, 1, on_every_rank=isinstance(error, DivergenceError))
            raise
        finally:
            if before is not None:
                signal.signal(signal.SIGTERM, before)

    def _on_sigterm(self, number: int, frame: object) -> None:
        """While Lightning's loops run, its own handler comes first, and tells the other ranks."""
        self.terminated, trainer = True, self.trainer
        if trainer and not trainer.received_sigterm:
            private.signal_launched(trainer, signal.SIGTERM)
            if private.only_waits(trainer):
                return  # the ranks may have to save
        raise SIGTERMException(SIGTERM_STATUS)

    def _exit(self, cause: str, status: int, on_every_rank: bool) -> NoReturn:
        line = f"lit-shift: error: {cause}"
        if trainer := self.trainer:
            if on_every_rank and trainer.local_rank:
                sys.exit(0)  # or the launcher would kill the first rank, which reports for all
            if not on_every_rank:
                private.signal_launched(trainer, signal.SIGKILL)  # they wait in a collective
            if path := run_folders.latest_checkpoint(trainer):
                line = f"{line.rstrip('.')}. The last good checkpoint is {path}"
        if status == 1:
            sys.exit(line)
        print(line, file=sys.stderr)
        sys.exit(status)
