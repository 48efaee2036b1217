"""Each tool, set up to do a piece of work and to be judged on it."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.processes import Command, Run, ctrlr, in_checkout, peer, vw
from bench.workspace import Workspace


@dataclass(frozen=True)
class Contestant:
    name: str
    commands: Sequence[Command]  # run one after another; their times add up
    # Figures of what the commands made, such as held-out log loss. This is not timed.
    judge: Callable[[], Mapping[str, float]] = dict
    timed: Callable[[Run], float] = lambda run: run.seconds
    feeder: Command | None = None
    stale: Path | None = None  # a cache of its own making, removed before each run


def from_checkout(checkout: Path, contestants: Sequence[Contestant]) -> list[Contestant]:
    """Another version of ctrlr does the work of the first. This version judges what it made."""
    ours = contestants[0]
    commands = [in_checkout(command, checkout) for command in ours.commands]
    return [replace(ours, name=f"{ours.name}, from {checkout.name}", commands=commands)]


def other_vw(python: Path, contestants: Sequence[Contestant]) -> list[Contestant]:
    """The build of VW that another Python has, such as conda-forge's."""
    return [
        replace(each, name=f"{each.name}, of {python}", commands=[[python, *each.commands[0][1:]]])
        for each in contestants
        if "vowpalwabbit" in each.commands[0]
    ]


def ctrlr_model(work: Workspace, data: object, test: Path, *flags: object) -> Contestant:
    model = work.scratch / "model.ctrlr"
    return Contestant(
        "ctrlr",
        [ctrlr("train", data, *flags, "-o", model, "--json")],
        lambda: work.judge(test, lambda scores: ctrlr("predict", model, test, "-o", scores)),
    )


def by_last_epoch(contestant: Contestant) -> Contestant:
    return replace(contestant, timed=lambda run: run.json["epochs"][-1]["seconds"])


def vw_model(
    work: Workspace, source: Command, test: Path, reading: Command = (), bits: int = 22
) -> Contestant:
    model = work.scratch / "model.vw"
    learning = ["--loss_function", "logistic", "-b", bits, "-f", model]
    return Contestant(
        "Vowpal Wabbit",
        [vw(*source, *reading, *learning)],
        lambda: work.judge(test, lambda scores: vw_predict(model, test, scores, *reading)),
    )


def vw_predict(model: Path, data: Path, scores: Path, *reading: object) -> Command:
    return vw("-t", "-i", model, "-d", data, *reading, "--link", "logistic", "-p", scores)


def sklearn_model(work: Workspace, data: Path, test: Path) -> Contestant:
    model = work.scratch / "model.sklearn"
    return Contestant(
        "scikit-learn SGDClassifier",
        [peer("sklearn_train", data, model)],
        lambda: work.judge(test, lambda scores: peer("sklearn_predict", model, test, scores)),
    )


def liblinear_model(work: Workspace, data: Path, test: Path, *flags: object) -> Contestant:
    """Its own program reads text several times faster than Python can, so that is preferred."""
    model = work.scratch / "model.liblinear"
    program = shutil.which("liblinear-train")
    return Contestant(
        "LIBLINEAR" if program else "LIBLINEAR from Python",
        [
            [
                *([program] if program else peer("liblinear_train")),
                "-q",
                "-s",
                0,
                *flags,
                data,
                model,
            ]
        ],
        lambda: work.judge(test, lambda scores: peer("liblinear_predict", model, test, scores)),
    )


def xlearn_model(
    work: Workspace, kind: str, data: Path, test: Path, epochs: int, valid: Path | str = ""
) -> Contestant:
    model = work.scratch / "model.xlearn"
    return Contestant(
        "xLearn",
        [peer("xlearn_train", kind, data, model, epochs, valid)],
        lambda: work.judge(test, lambda scores: peer("xlearn_predict", kind, model, test, scores)),
        stale=data.with_name(data.name + ".bin"),
    )


def xlearn_last_epoch(run: Run) -> float:
    """Its log has a line of epoch, loss and seconds, the last to two decimals."""
    return max(0.01, float(re.findall(r"\s\d+\s+\d+\.\d+\s+(\d+\.\d+)\s*\n", run.output)[-1]))


def torch_model(work: Workspace, data: Path, test: Path, bits: int, epochs: int) -> Contestant:
    def tensors(libffm: Path) -> Path:
        return work.derived(libffm, ".npy", lambda path: peer("torch_prepare", libffm, path))

    model = work.scratch / "model.torch"
    return Contestant(
        "PyTorch",
        [peer("torch_train", tensors(data), model, bits, epochs)],
        lambda: work.judge(
            test, lambda scores: peer("torch_predict", model, tensors(test), scores)
        ),
    )
