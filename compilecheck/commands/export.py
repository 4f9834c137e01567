"""Runs `trace --export`, which takes one process to export the target and another to load the program."""

import dataclasses
import tempfile

from ..model.events import CheckerFailed, Event, ExportEnded, ExportStage, Failure, Unchecked, last
from ..model.request import ExportTask, Job
from ..runner.supervisor import Supervisor
from .results.problems import why_stopped


def export_events(job: Job, supervisor: Supervisor) -> list[Event]:
    with tempfile.TemporaryDirectory(prefix="compilecheck-", ignore_cleanup_errors=True) as folder:
        for stage in (ExportStage.EXPORT, ExportStage.LOAD):
            events = supervisor.run(dataclasses.replace(job, task=ExportTask(folder, stage is ExportStage.LOAD)))
            if failed := last(events, CheckerFailed):
                return [failed]
            ended = last(events, ExportEnded) or ExportEnded(stage, Failure("", why_stopped(events)))
            if ended.failure:
                break
    return [*(event for event in events if isinstance(event, Unchecked)), ended]
