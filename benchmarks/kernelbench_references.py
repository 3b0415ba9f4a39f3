"""Tries evolve on KernelBench's own references.

python benchmarks/kernelbench_references.py CHECKOUT                # does each problem of levels 1 to 3 load?
python benchmarks/kernelbench_references.py CHECKOUT 1/5 2/9 ...    # judge these as their own candidates
python benchmarks/kernelbench_references.py CHECKOUT oddities       # those with unusual inputs or outputs
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evolve.config import FitnessSettings
from evolve.core.errors import ProblemUnusable
from evolve.core.records import Problem
from evolve.fitness import Judge
from evolve.problems import library
from evolve.suites import tasks

ODDITIES = "1/5 1/93 1/95 1/98 1/100 2/9 2/36 2/66 2/80 2/83 3/33 3/35 3/41"


def load(task, scratch):
    """Return the size of a problem's largest input. It loads on the meta device, and so takes no memory."""
    import torch

    from evolve.problems.loading import LoadedProblem
    from evolve.tensors import trees

    (path := scratch / "given.py").write_text(task.source)
    problem = LoadedProblem(library.read_problem(path).source, scratch, torch.device("meta"), "cuda")
    [shape] = problem.shapes
    try:
        with torch.device("meta"):
            problem.build(problem.model_class, shape)
    except (RuntimeError, NotImplementedError):  # its constructor reads a value
        problem.build(problem.model_class, shape)
    return max(tensor.numel() for tensor in trees.tensors(problem.inputs(shape, 0), "").values())


def judge(task, device):
    problem = Problem(task.name, task.source)
    try:
        with Judge(problem, FitnessSettings(workers=1), device) as judge:
            verdict = judge.evaluate(f"{task.source}\n\nModelNew = Model\n")
    except ProblemUnusable as refusal:
        return f"{task}: refused as {refusal.cause}: {refusal}"
    return f"{task}: {verdict.speedup:.3f}×" if verdict.ok else f"{task}: REJECTED: {verdict.reason}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout")
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=1, help="judges at once; on a GPU one times at a time")
    options = parser.parse_args()
    found = {f"{task.level}/{task.id}": task for task in tasks.load(options.checkout, (), None)}
    if names := " ".join(options.problems).replace("oddities", ODDITIES).split():
        with ThreadPoolExecutor(options.jobs) as pool:
            for line in pool.map(lambda name: judge(found[name], options.device), names):
                print(line, flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {name: load(task, Path(scratch)) for name, task in found.items()}
    print(f"{len(sizes)} of {len(found)} problems load.")
    print("With an input of 2³¹ elements or more:", *(name for name, size in sizes.items() if size >= 2**31))


if __name__ == "__main__":
    main()
