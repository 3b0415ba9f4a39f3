"""Writes a model's bottlenecks into a folder."""

import re
from collections import Counter
from itertools import count
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.core.source import fingerprint
from evolve.fitness.judge import hardware
from evolve.models.extraction import passes, seeds, selection
from evolve.models.extraction.problem_file import ProblemFile
from evolve.models.manifest import Bottleneck, Manifest, Place, Subject
from evolve.models.workloads import Workload
from evolve.utils.files import write_atomically

_HOST_BOUND = 1.25  # wall time over device time


def extract(workload: Workload, subject: Subject, folder: Path, top: int) -> Manifest:
    measured = passes.measure(workload)
    if not (groups := selection.bottlenecks(measured.root)[:top]):
        raise UsageError(
            f"no kernel can be put into {subject.name}: each of its calls works in place, draws random "
            "numbers, or runs under autocast, in a fused transformer layer or outside its modules"
        )
    device = workload.device
    is_host_bound = device.type == "cuda" and measured.wall_us > _HOST_BOUND * measured.time_us
    calls = Counter((one.place, one.call.program.digest) for one in measured.root.walk() if one.call)
    problems = tuple(
        _write(ProblemFile(group), subject.name, folder, calls, is_host_bound) for group in groups
    )
    manifest = Manifest(
        subject.moved(Path(), folder),
        "cuda" if device.type == "cuda" else "cpu",
        hardware.name(device),
        measured.time_us,
        top,
        problems,
    )
    manifest.write(folder)
    return manifest


def _write(
    problem: ProblemFile, model: str, folder: Path, calls: Counter[tuple[Place, str]], is_host_bound: bool
) -> Bottleneck:
    group, fitted = problem.group, seeds.fitted(problem)
    source = problem.source(model, is_host_bound=is_host_bound)
    operator = group.lead.match.operator if group.lead.match else None
    name = _free_name(operator or group.spans[0].title, folder)
    for file, text in {"problem.py": source, **fitted}.items():
        write_atomically(folder / name / file, [text])
    places = tuple(dict.fromkeys(span.place for span in group.spans))
    return Bottleneck(
        name=name,
        operator=operator,
        program=group.lead.program.digest,
        problem=fingerprint(source),
        cases=problem.cases(),
        places=places,
        time_us=group.time_us,
        floor_us=group.floor_us,
        calls=sum(calls[place, group.lead.program.digest] for place in places),
        seeds=tuple(fitted),
    )


def _free_name(title: str, folder: Path) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", title).lower()
    stem = "_".join(re.findall(r"[a-z0-9]+", words)) or "part"
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if not (folder / name).exists())
