"""The comparisons. Each takes a workspace and a number of rows, and lines up its contestants."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.contestants import (
    Contestant,
    by_last_epoch,
    ctrlr_model,
    liblinear_model,
    sklearn_model,
    torch_model,
    vw_model,
    vw_predict,
    xlearn_last_epoch,
    xlearn_model,
)
from bench.peers import CRITEO_COLUMNS
from bench.processes import CHECKOUT, ctrlr, peer, python, run, vw
from bench.workspace import Workspace

# The file whose reading is the floor, and the contestants, with ctrlr first.
LineUp = tuple[Path | None, Sequence[Contestant]]
SetUp = Callable[[Workspace, int], LineUp]

# LIBLINEAR's C, near its best on synthetic rows. Its default of 1 is both slower and worse.
_COST = 0.03


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: int
    repeats: int
    set_up: SetUp
    is_race: bool = True  # else the contestants do different work, and no ratio is given
    by_default: bool = True
    warm: bool = True  # whether a small round comes first


COMPARISONS: dict[str, Comparison] = {}


def comparison(name: str, title: str, rows: int, repeats: int, **more: bool) -> Callable:
    def register(set_up: SetUp) -> SetUp:
        COMPARISONS[name] = Comparison(title, rows, repeats, set_up, **more)
        return set_up

    return register


@comparison("linear-long", "LibSVM to linear model, long", 40_000_000, 5, by_default=False)
@comparison("linear", "LibSVM to linear model", 12_000_000, 3)
def linear(work: Workspace, rows: int) -> LineUp:
    data, test = work.synth(rows), work.held_out(rows)
    theirs = vw_model(work, ["-d", work.for_vw(data)], work.for_vw(test))
    return data, [ctrlr_model(work, data, test), theirs]


@comparison("linear-in-memory", "LibSVM to linear model, peers that load it all", 500_000, 1)
def linear_in_memory(work: Workspace, rows: int) -> LineUp:
    data, test = work.synth(rows), work.held_out(rows)
    liblinear = liblinear_model(work, data, test, "-B", 1, "-c", _COST)
    return data, [ctrlr_model(work, data, test), sklearn_model(work, data, test), liblinear]


@comparison("epochs", "Each further epoch; VW on its cache", 2_000_000, 3)
def epochs(work: Workspace, rows: int) -> LineUp:
    data, test = work.synth(rows), work.held_out(rows)

    def on_cache(libsvm: Path) -> Contestant:
        text = work.for_vw(libsvm)
        caching = ["-d", text, "-b", 22, "--noop", "--passes", 2, "--holdout_off", "--cache_file"]
        cache = work.derived(text, ".cache", lambda path: vw(*caching, path))
        source = ["--cache_file", cache, "--passes", 2, "--holdout_off"]
        return vw_model(work, source, work.for_vw(test))

    # VW reports no time for a pass, so what it takes to start and to save is subtracted.
    fixed = min(run(on_cache(work.synth(100)).commands[0]).seconds for _ in range(3))
    theirs = replace(on_cache(data), timed=lambda done: max(0.001, done.seconds - fixed) / 2)
    return None, [by_last_epoch(ctrlr_model(work, data, test, "--epochs", 2)), theirs]


def _raw(work: Workspace, rows: int, packed: Callable[[Path], Path]) -> LineUp:
    log, test = work.synth(rows, "criteo"), work.held_out(rows, "criteo")
    header = ",".join(["_label", *CRITEO_COLUMNS])
    reading = ["--csv", "--csv_separator", r"\t", "--csv_no_file_header", "--csv_header", header]
    data, source = packed(log), ["-d", packed(work.for_vw_csv(log))]
    theirs = vw_model(work, source, work.for_vw_csv(test), reading, bits=24)
    return data, [ctrlr_model(work, data, test, "--config", "criteo"), theirs]


@comparison("raw", "Raw Criteo-layout log to model; vw --csv", 4_000_000, 3)
def raw(work: Workspace, rows: int) -> LineUp:
    return _raw(work, rows, lambda log: log)


@comparison("raw-gzip", "Gzipped raw log to model; vw --csv", 2_000_000, 5)
def raw_gzip(work: Workspace, rows: int) -> LineUp:
    return _raw(work, rows, work.gzipped)


@comparison("raw-growth", "Raw log to model, ten times the rows", 20_000_000, 1, is_race=False)
def raw_growth(work: Workspace, rows: int) -> LineUp:
    def training(count: int) -> Contestant:
        log, test = work.synth(count, "criteo"), work.held_out(count, "criteo")
        ours = ctrlr_model(work, log, test, "--config", "criteo")
        return replace(ours, name=f"ctrlr, {count:,} rows")

    return None, [training(rows // 10), training(rows)]


@comparison("split", "Split a raw log by time", 2_000_000, 5)
def split(work: Workspace, rows: int) -> LineUp:
    log, parts = work.synth(rows, "csv"), work.scratch / "parts"
    splitting = ctrlr("split", log, "--time", "timestamp", "-o", parts)
    return log, [Contestant("ctrlr", [splitting], stale=parts)]


@comparison("run", "Raw log to a judged model and its report", 2_000_000, 3)
def whole_run(work: Workspace, rows: int) -> LineUp:
    log, folder = work.synth(rows, "criteo"), work.scratch / "out"
    return log, [Contestant("ctrlr", [ctrlr("run", "criteo", log, "-o", folder)], stale=folder)]


@comparison("encode", "Raw Criteo-layout log to hashed LibSVM", 2_000_000, 1)
def encode(work: Workspace, rows: int) -> LineUp:
    data, output = work.synth(rows, "criteo"), work.scratch / "encoded.svm"
    return data, [
        Contestant(
            "ctrlr", [ctrlr("encode", data, "--config", "criteo", "-o", output)], stale=output
        ),
        Contestant("FeatureHasher", [peer("sklearn_encode", data, output, 24)], stale=output),
    ]


@comparison("prepare-memory", "Memory of split and encode", 20_000_000, 1, is_race=False)
def prepare_memory(work: Workspace, rows: int) -> LineUp:
    contestants = []
    for count in (rows // 10, rows):
        log = work.synth(count, "csv")
        split = ctrlr("split", log, "--time", "timestamp", "-o", work.scratch / "parts")
        counts = ",".join(name for name in CRITEO_COLUMNS if name.startswith("I"))
        flags = ["--label", "click", "--time", "timestamp", "--numeric", counts]
        encode = ctrlr("encode", log, *flags, "-o", work.scratch / "prepared.svm")
        contestants.append(Contestant(f"ctrlr split, {count:,} rows", [split]))
        contestants.append(Contestant(f"ctrlr encode, {count:,} rows", [encode]))
    return log, contestants


@comparison("predict", "Predict to a file; vw -t -p", 4_000_000, 3)
def predict(work: Workspace, rows: int) -> LineUp:
    data, (_, (ours, theirs)) = work.synth(rows), linear(work, max(100, rows // 4))
    for contestant in (ours, theirs):
        run(contestant.commands[0])
    models, scores = work.scratch / "model", work.scratch / "predictions.txt"
    return data, [
        replace(ours, commands=[ctrlr("predict", f"{models}.ctrlr", data, "-o", f"{scores}.1")]),
        replace(
            theirs, commands=[vw_predict(models.with_suffix(".vw"), work.for_vw(data), scores)]
        ),
    ]


@comparison("check", "Check a raw log; predict on it", 2_000_000, 5, by_default=False)
def check(work: Workspace, rows: int) -> LineUp:
    log, model = work.synth(rows, "criteo"), work.scratch / "model.ctrlr"
    run(ctrlr("train", log, "--config", "criteo", "-o", model))
    return log, [
        Contestant("ctrlr check", [ctrlr("check", model, log)]),
        Contestant("ctrlr predict", [ctrlr("predict", model, log, "-o", work.scratch / "scores")]),
    ]


@comparison("profile", "Train on a raw log; without a profile", 2_000_000, 7, by_default=False)
def profile(work: Workspace, rows: int) -> LineUp:
    log = work.synth(rows, "criteo")
    line = ("train", log, "--config", "criteo", "-o", work.scratch / "model.ctrlr")
    return log, [
        Contestant("ctrlr", [ctrlr(*line)]),
        Contestant("ctrlr --no-profile", [ctrlr(*line, "--no-profile")]),
    ]


@comparison("csr", "LibSVM to a CSR matrix, imports included", 4_000_000, 2)
def csr(work: Workspace, rows: int) -> LineUp:
    data = work.synth(rows)

    def reader(name: str, module: str, function: str) -> Contestant:
        code = f"import sys; from {module} import {function}; {function}(sys.argv[1])"
        return Contestant(name, [python("-c", code, data)])

    return data, [
        reader("ctrlr", "ctrlr", "read_libsvm"),
        reader("load_svmlight_file", "sklearn.datasets", "load_svmlight_file"),
    ]


def _factorized(work: Workspace, rows: int, kind: str, epochs: int) -> LineUp:
    """xLearn allocates and saves a vector for every possible index, so there are fewer."""
    form, bits, factors = ("libsvm", 20, 8) if kind == "fm" else ("ffm", 18, 4)
    data, test = work.synth(rows, form, bits), work.held_out(rows, form, bits)
    ours = ctrlr_model(work, data, test, "--model", kind, "--factors", factors, "--epochs", epochs)
    theirs = xlearn_model(work, kind, data, test, epochs)
    if epochs == 1:
        return data, [ours, theirs]
    theirs = replace(theirs, timed=xlearn_last_epoch, stale=None)
    return None, [by_last_epoch(ours), theirs]


@comparison("fm", "LibSVM to FM model, k = 8, one epoch", 1_000_000, 3)
def fm(work: Workspace, rows: int) -> LineUp:
    return _factorized(work, rows, "fm", 1)


@comparison("fm-epoch", "FM epoch, k = 8", 1_000_000, 5)
def fm_epoch(work: Workspace, rows: int) -> LineUp:
    return _factorized(work, rows, "fm", 2)


@comparison("ffm-epoch", "FFM epoch, k = 4", 200_000, 3)
def ffm_epoch(work: Workspace, rows: int) -> LineUp:
    return _factorized(work, rows, "ffm", 2)


@comparison("dnn-epoch", "Network epoch, 39×8 → 128 → 64 → 1, batch 512", 300_000, 3)
def dnn_epoch(work: Workspace, rows: int) -> LineUp:
    data, test = work.synth(rows, "ffm", 20), work.held_out(rows, "ffm", 20)
    shape = ["--model", "dnn", "--factors", 8, "--hidden", "128,64", "--batch-size", 512]
    contestants = (
        ctrlr_model(work, data, test, *shape, "--epochs", 2),
        torch_model(work, data, test, 20, 2),
    )
    return None, list(map(by_last_epoch, contestants))


@comparison("lbfgs", "LibSVM to the exact optimum", 1_000_000, 1)
def lbfgs(work: Workspace, rows: int) -> LineUp:
    data, test, l2 = work.synth(rows), work.held_out(rows), 1 / (_COST * rows)
    ours = ctrlr_model(work, data, test, "--optimizer", "lbfgs", "--no-bias", "--l2", l2)
    theirs = liblinear_model(work, data, test, "-c", _COST)
    model = work.scratch / "model.liblinear"

    def objective() -> dict[str, float]:
        return run(peer("liblinear_objective", model, data, l2)).json

    def our_objective() -> dict[str, float]:
        run(
            ctrlr(
                "export",
                model.with_suffix(".ctrlr"),
                "--format",
                "liblinear",
                "--force",
                "-o",
                model,
            )
        )
        return objective()

    return data, [
        replace(ours, judge=lambda: {**ours.judge(), **our_objective()}),
        replace(theirs, judge=lambda: {**theirs.judge(), **objective()}),
    ]


@comparison("lbfgs-fit", "A matrix in memory to the exact optimum", 1_000_000, 5)
def lbfgs_fit(work: Workspace, rows: int) -> LineUp:
    """Only `fit` is timed. Snap ML is told the fewest epochs that reach ctrlr's objective."""
    data, weights = work.synth(rows), work.scratch / "weights.npy"
    matrix = work.derived(data, ".npz", lambda path: peer("save_matrix", data, path))
    epochs = work.derived(
        matrix, ".epochs", lambda path: peer("snapml_epochs", matrix, _COST, path)
    )

    def fitting(name: str, task: str, *more: object) -> Contestant:
        return Contestant(
            name,
            [peer(task, matrix, _COST, weights, *more)],
            lambda: run(peer("matrix_objective", matrix, _COST, weights)).json,
            lambda done: done.json["seconds"],
        )

    return None, [
        fitting("ctrlr", "ctrlr_fit"),
        fitting("Snap ML", "snapml_fit", epochs.read_text()),
    ]


@comparison("tune", "Choosing among 8 candidates", 1_000_000, 1)
def tune(work: Workspace, rows: int) -> LineUp:
    data, test, valid = work.synth(rows), work.held_out(rows), work.held_out(rows, seed=2)
    rates, penalties = ("0.02", "0.05", "0.1", "0.2"), ("1e-6", "1e-5")
    grid = ["--lr", ",".join(rates), "--l2", ",".join(penalties)]
    tuning = ctrlr("tune", data, "--valid", valid, *grid, "-o", work.scratch / "model.ctrlr")
    trainings = [
        ctrlr_model(work, data, test, "--valid", valid, "--lr", rate, "--l2", penalty).commands[0]
        for rate, penalty in itertools.product(rates, penalties)
    ]
    return data, [
        replace(ctrlr_model(work, data, test), name="ctrlr tune", commands=[tuning]),
        Contestant("8 runs of train", trainings),
    ]


@comparison("start-up", "Train on 100 rows, warm", 100, 15)
def start_up(work: Workspace, rows: int) -> LineUp:
    probe = work.scratch / "probe.py"
    probe.write_text("import numba\n@numba.njit(cache=True)\ndef f(x):\n    return x + 1\nf(1)\n")
    run([sys.executable, probe])
    training = ctrlr("train", work.synth(100), "-o", work.scratch / "model.ctrlr")
    return None, [
        Contestant("ctrlr", [training]),
        Contestant("numba and one cached call", [[sys.executable, probe]]),
    ]


@comparison("first-run", "The README's first run, nothing compiled yet", 1, 5, warm=False)
def first_run(work: Workspace, rows: int) -> LineUp:
    cache, log = work.scratch / "kernels", CHECKOUT / "data" / "demo.csv.gz"
    running = ctrlr("run", "demo", log, "-o", cache / "out")
    return None, [Contestant("ctrlr", [["env", f"CTRLR_CACHE_DIR={cache}", *running]], stale=cache)]


def _piped(work: Workspace, rows: int, bits: int) -> Contestant:
    """`synth` shares the cores, so the CPU time of `train` says more than the wall time."""
    return replace(
        ctrlr_model(work, "-", work.held_out(rows, bits=bits)),
        name=f"ctrlr, {rows:,} rows",
        feeder=ctrlr("synth", "--rows", rows, "--hash-bits", bits, "-o", "-"),
    )


@comparison("scale", "From a pipe, hashed into 2^30 slots", 80_000_000, 1, is_race=False)
def scale(work: Workspace, rows: int) -> LineUp:
    return None, [_piped(work, rows, 30)]


@comparison(
    "growth", "From a pipe, ten times the rows over 2^20 slots", 40_000_000, 1, is_race=False
)
def growth(work: Workspace, rows: int) -> LineUp:
    return None, [_piped(work, count, 20) for count in (rows // 10, rows)]
