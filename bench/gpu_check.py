"""Checks and times fastgman on a GPU, from a bare checkout: python -m bench.gpu_check [STAGE ...]

Stages run in order of importance, each within a time limit. A stage of tests runs on all cores, and timings are taken
one at a time. A failure does not stop the rest, and the results file is rewritten after every stage.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from .flavours import flavours
from .measurements import PARTS
from .provenance import ROOT, provenance
from .workers import cores, most_workers
from .workloads import TINY_VARIABLE

STAGE_SECONDS = 540
_GRACE_SECONDS = 10  # for pytest to print its failures, once it is interrupted
_LOG_TAIL = 6000  # characters kept of a process that did not pass
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_SLOW_TESTS = ("tests/gpu/test_endurance.py", "tests/gpu/test_full_sweep.py")
_SIZES = ("small", "large")


class Tests(NamedTuple):
    """Arguments for pytest. The tests are dealt out to a process on each core."""

    arguments: Sequence[str]


class Timings(NamedTuple):
    """Arguments for pytest, for benchmarks that have the GPU to themselves."""

    arguments: Sequence[str]


class Study(NamedTuple):
    """A module of `bench.studies`, and its arguments."""

    name: str
    arguments: Sequence[str]


Stage = Tests | Timings | Study


def stages(device: torch.device, photos: Sequence[str] = ()) -> dict[str, Stage]:
    """`photos` are the arguments of that study."""

    def steps(rivals: str, workloads: str = "all", *others: str) -> Timings:
        return Timings(["bench/test_step.py", f"--workloads={workloads}", f"--rivals={rivals}", *others])

    def screening(compiled: bool) -> Timings:
        chosen = [name for name, each in flavours(device).items() if each.compiled == compiled]
        return steps(",".join(chosen), "mnist")

    left_out = [f"--ignore={path}" for path in (*_SLOW_TESTS, "tests/kernels/test_compilation.py")]
    others = ("engine", "method", "nn", "ops", "runs", "training", "evaluation", "test_functional.py")
    return {
        "correctness": Tests(["tests/kernels", "tests/gpu", *left_out]),
        "steps": steps("none", "all", "--details"),
        "ways-in": Timings(["bench/features", "-k", "not small and not large"]),
        "rivals": steps("best-uncompiled"),
        "rivals-compiled": steps("best-compiled"),
        "other-tests": Tests([f"tests/{name}" for name in others]),
        "photos": Study("photos", photos),
        "endurance": Tests(_SLOW_TESTS),
        "costs": Timings(["bench/test_workload.py"]),
        "ladder": steps("ladder", "mnist,many"),
        "by-count": steps("best", "by-count"),
        **{f"features-{size}": Timings(["bench/features", "-k", size]) for size in _SIZES},
        "flavours": screening(False),
        "flavours-compiled": screening(True),
    }


def _commands(stage: Stage, results: Path, processes: int) -> list[list[str]]:
    match stage:
        case Tests(arguments):
            options = ["--continue-on-collection-errors", "-p", "bench.shards", *arguments]
            return [[*_PYTEST, *options, f"--shard={index}/{processes}"] for index in range(processes)]
        case Timings(arguments):
            return [[*_PYTEST, *arguments, f"--results={results}"]]
        case Study(name, arguments):
            return [[sys.executable, "-m", f"bench.studies.{name}", *arguments, f"--results={results}"]]


def _run(commands: list[list[str]], scratch: Path, seconds: float) -> list[tuple[int | None, str]]:
    """Run them side by side. Each gives its exit status, which is None if it ran out of time, and its output."""
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if len(commands) > 1 else {})
    logs, processes = [scratch / f"log-{index}" for index in range(len(commands))], []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as sink:
                options = {"stdout": sink, "stderr": sink, "start_new_session": True}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, **options))
        _wait_for(processes, seconds)
        statuses = [process.poll() for process in processes]
        for process in processes:
            process.send_signal(signal.SIGINT)
        _wait_for(processes, _GRACE_SECONDS)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any worker or compiler that it started
            process.wait()
    # The file is committed, so it should not carry this machine's paths.
    texts = [log.read_text(errors="replace").replace(f"{ROOT}/", "").replace(sys.prefix, "<python>") for log in logs]
    return [(status, text.strip()) for status, text in zip(statuses, texts, strict=True)]


def _wait_for(processes: list[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())


def _summary(outputs: list[str]) -> str:
    """The sum of the last lines, such as "3 failed, 120 passed"."""
    counts: dict[str, int] = {}
    for output in outputs:
        for count, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", output.rpartition("\n")[2]):
            counts[outcome] = counts.get(outcome, 0) + int(count)
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))


def run_stage(name: str, stage: Stage, seconds: float, processes: int, pictures: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        measured, started = Path(scratch, f"{name}.json"), time.monotonic()
        ends = _run(_commands(stage, measured, processes), Path(scratch), seconds)
        # A process may be dealt no test, but not all of them.
        ends = [end for end in ends if end[0] != pytest.ExitCode.NO_TESTS_COLLECTED] or ends
        statuses = {status for status, _ in ends}
        result = {
            "status": "timed out" if None in statuses else "passed" if statuses == {0} else "failed",
            "seconds": round(time.monotonic() - started),
            "summary": _summary([output for _, output in ends]),
        }
        if failures := [output[-_LOG_TAIL:] for status, output in ends if status != 0]:
            result["output"] = "\n\n".join(failures)
        if measured.exists():
            parts = json.loads(measured.read_text())
            result |= {part: parts[part] for part in (*PARTS, "runs") if parts.get(part)}
        for picture in Path(scratch).glob("*.png"):
            shutil.copy(picture, pictures / f"gpu-{picture.name}")
    print(result.get("output", result["summary"]) if isinstance(stage, Tests) else ends[0][1], flush=True)
    return result


def run_stages(chosen: Mapping[str, Stage], path: Path, seconds: float, processes: int) -> bool:
    """Add the stages' results to the file, and say whether all of them passed."""
    report: dict[str, Any] = provenance() | {"stages": {}}
    if path.exists():
        report["stages"] = json.loads(path.read_text("utf-8"))["stages"]
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, stage in chosen.items():
        print(f"=== {name}", flush=True)
        report["stages"][name] = run_stage(name, stage, seconds, processes, path.parent)
        path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    for name in chosen:
        result = report["stages"][name]
        print(f"{name:20}{result['status']:11}{result['seconds']:4} s  {result['summary']}")
    print(f"The results are in {path}")
    return all(report["stages"][name]["status"] == "passed" for name in chosen)


def _processes(device: torch.device) -> int:
    """For a stage of tests."""
    return min(cores(), most_workers(device)) if device.type == "cuda" else cores()


def rehearsal(stage: Stage) -> Stage:
    """Tests are collected and not run. Benchmarks and studies shrink by themselves."""
    return Tests([*stage.arguments, "--collect-only"]) if isinstance(stage, Tests) else stage


def main() -> int:
    on_a_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_a_gpu else "cpu")
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(stages(device))}")
    parser.add_argument("--out", type=Path, help="the folder for the results (default: bench/results)")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="for each stage (default: %(default)s)")
    parser.add_argument("--data", help="CIFAR-10 for the stage photos (default: download it)")
    parser.add_argument("--metric", help="for the stage photos, such as timm:local-dir:FOLDER")
    parser.add_argument("--dry-run", action="store_true", help="try the stages at a toy size, with or without a GPU")
    args = parser.parse_args()

    # The whole study takes longer than a stage may, so this is its first seed.
    photos = ["--seeds=1", "--no-small", *(["--data=demo", "--metric=timm:resnet18.a1_in1k"] if args.dry_run else [])]
    photos += [f"--{name}={value}" for name in ("data", "metric") if (value := getattr(args, name))]
    known = stages(device, photos)
    if unknown := [name for name in args.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(known)}")
    if not (on_a_gpu or args.dry_run):
        print("gpu-check needs a CUDA GPU, and torch finds none. Nothing was checked.", file=sys.stderr)
        return 1
    chosen = {name: known[name] for name in args.stages or known}
    if args.dry_run:
        os.environ[TINY_VARIABLE] = "1"
        chosen = {name: rehearsal(stage) for name, stage in chosen.items()}
        path = (args.out or ROOT / "build") / "dry-run.json"
    else:
        # Stages that run singly on the same GPU, torch and code gather in one file.
        about = provenance()
        name = f"{about['gpu']['name']} torch {torch.__version__} {about['code_hash']}".lower()
        path = (args.out or ROOT / "bench" / "results") / f"{re.sub(r'[^a-z0-9.]+', '-', name)}.json"
    return 0 if run_stages(chosen, path, args.seconds, _processes(device)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
