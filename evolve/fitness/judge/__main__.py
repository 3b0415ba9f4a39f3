"""The judge process: loads a problem, then answers each request in a thread of its own."""

import os
import sys
import threading
from contextlib import closing, suppress
from dataclasses import asdict

from evolve.config import FitnessSettings
from evolve.errors import UsageError
from evolve.fitness import modules, problem
from evolve.fitness.client import Rival
from evolve.fitness.judge import hardware
from evolve.fitness.judge.examiner import Examiner
from evolve.fitness.judge.remote import Spawner
from evolve.fitness.wire import Channel, Disconnected, Message
from evolve.records import Problem


def main(control: Channel, spawner: Channel) -> None:
    opening = control.receive()
    subject = Problem(**opening["problem"])
    settings = FitnessSettings(**opening["settings"])
    try:
        device = hardware.choose(opening["device"])
        examiner = Examiner(subject.source, settings, device, Spawner(spawner, device))
        greeting = {"bench": asdict(examiner.measure_bench()), "workers": examiner.workers}
    except UsageError as error:
        greeting = {"refused": f"cannot judge {subject.name}: {error}"}
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a problem file may raise anything
        greeting = {
            "refused": f"the problem {subject.name} fails: {modules.explain(error, problem.FILE_NAME)}"
        }
    control.send(greeting)
    while "bench" in greeting:
        descriptors: list[int] = []
        request = control.receive(descriptors=descriptors)
        threading.Thread(target=answer, args=(examiner, request, Channel(descriptors[0]))).start()


def answer(examiner: Examiner, request: Message, caller: Channel) -> None:
    with closing(caller), suppress(Disconnected):
        try:
            verdict = examiner.evaluate(request["source"], request["rival"] and Rival(**request["rival"]))
            reply: Message = {"verdict": asdict(verdict)}
        except Exception as error:  # noqa: BLE001 - the caller retries with a new judge
            reply = {"fault": modules.explain(error, problem.FILE_NAME)}
        caller.send(reply)


if __name__ == "__main__":
    with suppress(Disconnected):
        main(Channel(int(sys.argv[1])), Channel(int(sys.argv[2])))
    os._exit(0)  # nobody is left to hear the verdicts in flight
