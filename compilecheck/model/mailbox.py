"""Defines the files through which the runner and a worker talk about one job.

They are files rather than pipes because a target may close our descriptors, or leave them open in
a child that outlives it.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import TypeVar

from .codec import decode, encode
from .env_checks import EnvCheck
from .events import Event, from_lines, to_line
from .request import Job

T = TypeVar("T", Job, EnvCheck)


@dataclass(frozen=True)
class Mailbox:
    folder: str

    @property
    def events_file(self) -> str:
        return os.path.join(self.folder, "events.jsonl")

    @property
    def stack_file(self) -> str:
        return os.path.join(self.folder, "stack.txt")

    @property
    def _job_file(self) -> str:
        return os.path.join(self.folder, "job.json")

    def put_job(self, job: Job | EnvCheck) -> None:
        with open(self._job_file, "w", encoding="ascii") as file:
            json.dump(encode(job), file)

    def job(self, kind: type[T]) -> T:
        with open(self._job_file, encoding="ascii") as file:
            return decode(kind, json.load(file))

    def events(self) -> list[Event]:
        with contextlib.suppress(FileNotFoundError), open(self.events_file, "rb") as file:
            return list(from_lines(file))
        return []

    def emit(self, event: Event) -> None:
        with open(self.events_file, "ab") as file:
            file.write(to_line(event))
