"""`quantcheck submit`: a Slurm job array of shards for each GPU generation."""

import contextlib
import datetime
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from quantcheck.harness.results.store import MANIFEST, load_run
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import Generation, find_generation

_MOST_REQUEUES = 10
_POLL_SECONDS = 5
_MOST_FAILED_POLLS = 120
_SECONDS_TO_STOP = 20
_TERMINATED = (130, -signal.SIGTERM)
_LONGEST_GRACE_SECONDS = 3600


class Destination(NamedTuple):
    generation: Generation
    partition: str | None
    constraint: str | None


@dataclass
class Shard:
    """What a job runs. It is pickled, and called again after a pre-emption."""

    arguments: Sequence[str]
    folder: Path

    def __call__(self) -> int:
        resume = ["--resume"] if (self.folder / MANIFEST).exists() else []
        command = [sys.executable, "-m", "quantcheck", "run", *self.arguments, *resume]
        # In a session of its own, away from the signals that are meant for submitit.
        process = subprocess.Popen([*command, "--out", str(self.folder)], start_new_session=True)
        try:
            status = process.wait()
            if status in _TERMINATED:
                # Slurm warns every process of a pre-emption, and requeues no job that has ended.
                time.sleep(_LONGEST_GRACE_SECONDS)
            return status
        finally:
            process.terminate()  # it then marks what is left as missing, and frees the folder
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)

    def checkpoint(self) -> Any:
        """submitit calls this on a pre-emption or at the time limit, and requeues the result."""
        return _submitit().helpers.DelayedSubmission(self)


Job = tuple[Any, Shard]  # submitit's, and what it runs


def destinations(partitions: Sequence[str], constraints: Sequence[str]) -> list[Destination]:
    found: list[dict[str, str]] = []
    for flag, given in (("--partition", partitions), ("--constraint", constraints)):
        found.append({})
        for text in given:
            spelling, _, value = text.partition("=")
            if not value or not value.isprintable():
                raise UsageError(f"{flag} must be GENERATION=NAME, such as sm90=h100, not {text!r}")
            if (name := find_generation(spelling).name) in found[-1]:
                raise UsageError(f"{flag} is given twice for {name}")
            found[-1][name] = value
    if not partitions and not constraints:
        raise UsageError("say where each generation runs, such as --partition sm90=h100")
    names = {**found[0], **found[1]}
    return [
        Destination(find_generation(name), *(each.get(name) for each in found)) for name in names
    ]


def submit(
    places: Sequence[Destination],
    arguments: Sequence[str],
    out: Path,
    *,
    shards: int,
    minutes: int,
    cpus: int,
    sbatch: Mapping[str, str],
    say: Callable[[str], None],
) -> list[Job]:
    submitit, out = _submitit(), out.absolute()
    for program in ("sbatch", "srun", "squeue"):
        if not shutil.which(program):
            raise UsageError(f"{program} was not found: submit from a machine of the Slurm cluster")
    if any(out.glob(f"*/*/{MANIFEST}")):
        raise UsageError(f"{out} holds runs already: choose another --out")
    batch, jobs = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}-{os.getpid()}", list[Job]()
    asks_for_gpus = any(option.startswith(("gres", "gpus")) for option in sbatch)
    try:
        for generation, partition, constraint in places:
            folder = out / generation.name
            executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=_MOST_REQUEUES)
            wanted = {
                "partition": partition,
                "constraint": constraint,
                "gpus_per_node": int(generation.is_gpu and not asks_for_gpus),
            }
            executor.update_parameters(
                job_name=f"quantcheck-{generation.name}",
                time=minutes,
                cpus_per_task=cpus,
                signal_delay_s=min(90, 15 * minutes),
                stderr_to_stdout=True,
                additional_parameters={"requeue": True, **sbatch},
                **{name: value for name, value in wanted.items() if value},
            )
            common = [*arguments, "--batch", batch, "--require-device", generation.name]
            common += [] if generation.is_gpu else [f"--workers={cpus}"]
            own = [
                Shard([*common, "--shard", f"{index}/{shards}"], folder / f"shard-{index}")
                for index in range(1, shards + 1)
            ]
            jobs += zip(executor.submit_array(own), own, strict=True)
            say(f"{generation.name}: {shards} shard(s), as job {_array(jobs[-1][0])}")
    except (RuntimeError, OSError) as error:  # submitit's refusals share no narrower class
        cancel(jobs)
        raise UsageError(
            f"Slurm took no job for {generation.name}, so all were cancelled: {error}"
        ) from None
    return jobs


def wait(jobs: Sequence[Job]) -> None:
    """By `squeue`, since `sacct`, which submitit asks, needs an accounting database."""
    arrays = {_array(job) for job, _ in jobs}
    command, failures = ["squeue", "--me", "--all", "--noheader", "--format=%F"], 0
    while True:
        listed = subprocess.run(command, capture_output=True, text=True)
        failures = failures + 1 if listed.returncode else 0
        if failures > _MOST_FAILED_POLLS:
            raise UsageError(f"the jobs go on, but squeue keeps failing: {listed.stderr.strip()}")
        if not failures and arrays.isdisjoint(listed.stdout.split()):
            return
        time.sleep(_POLL_SECONDS)


def cancel(jobs: Sequence[Job]) -> None:
    if jobs:
        subprocess.run(["scancel", *{_array(job) for job, _ in jobs}])


def problems(jobs: Sequence[Job]) -> Iterator[str]:
    """One for each shard that did not end as expected."""
    for job, shard in jobs:
        name = f"{shard.folder.parent.name}/{shard.folder.name}"
        try:
            run = load_run(shard.folder)
            yield from (f"{name}: nothing of {subject} was judged" for subject in run.unjudged)
            if unexpected := run.unexpected:
                first = unexpected[0].cell.id
                yield f"{name}: {len(unexpected)} cell(s) were not as expected, such as {first}"
        except UsageError:
            errors = [
                line for line in (job.stdout() or "").splitlines() if line.startswith("Error")
            ]
            yield f"{name} never reported. {errors[-1] if errors else ''} See {job.paths.stdout}"


def _array(job: Any) -> str:
    return str(job.job_id).partition("_")[0]


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise UsageError("submit needs submitit: install quantcheck[slurm]") from None
    return submitit
