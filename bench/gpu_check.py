"""Checks and times fastgman on a GPU, from a bare checkout: python -m bench.gpu_check [STAGE ...]

Stages run in order of importance, each in its own process and within a time limit. A failure does not stop the rest,
and the results file is rewritten after every stage.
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
from typing import Any

import torch

from .flavours import flavours
from .provenance import ROOT, provenance
from .workloads import WORKLOADS

STAGE_SECONDS = 285
_STEPS = "bench/test_step.py"
_LOG_TAIL = 6000  # characters kept of a stage that did not pass


def stages() -> dict[str, list[str]]:
    """Each stage's arguments for pytest."""
    every = flavours(torch.device("cuda")) if torch.cuda.is_available() else {}

    def screening(compiled: bool, *banks: str) -> list[str]:
        names = [name for name, flavour in every.items() if flavour.compiled == compiled and flavour.bank in banks]
        return [_STEPS, "--workloads=mnist", f"--rivals={','.join(names)}"]

    return {
        "kernels": ["tests/kernels/test_values.py", "tests/kernels/test_layers.py", "-k", "not workloads_step"],
        "mnist-ops": ["bench/test_workload.py", "--workloads=mnist"],
        "mnist": [_STEPS, "--workloads=mnist"],
        "engine": ["tests/gpu/test_graphs.py", "tests/kernels/test_engine_on_kernels.py"],
        "workloads-kernels": ["tests/kernels/test_layers.py", "-k", "workloads_step"],
        **{name: ["bench/test_workload.py", _STEPS, f"--workloads={name}"] for name in WORKLOADS if name != "mnist"},
        "plan": ["tests/engine/dispatch/test_plan.py", "tests/test_functional.py"],
        "parity": ["tests/ops/test_convolutions.py", "tests/engine/test_step.py"],
        "method": ["tests/method/test_game.py", "tests/nn/test_bank.py"],
        "own-networks": ["tests/engine/custom/test_networks.py"],
        "runs": ["tests/training/test_trainer.py", "tests/runs/test_folder.py"],
        "evaluation": [
            "tests/evaluation/test_gmam.py",
            "tests/evaluation/test_quality.py",
            "tests/training/test_sweeps.py",
        ],
        "sweep": ["tests/gpu/test_full_sweep.py"],
        "endurance": ["tests/gpu/test_endurance.py"],
        "ranks": ["tests/gpu/test_nccl.py"],
        "by-count": [_STEPS, "--workloads=by-count"],
        **{f"features-{size}": ["bench/test_features.py", "-k", size] for size in ("small", "large")},
        "flavours": screening(False, "loop", "grouped", "vmap"),
        **{f"flavours-compiled-{bank}": screening(True, bank) for bank in ("grouped", "loop", "vmap")},
    }


def run_stage(arguments: Sequence[str], seconds: float, plots: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        log, measured = Path(scratch, "log"), Path(scratch, "measured.json")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
        if arguments[0].startswith("bench"):
            command.append(f"--results={measured}")
        started = time.monotonic()
        with log.open("w") as sink:
            process = subprocess.Popen(command, cwd=ROOT, stdout=sink, stderr=sink, start_new_session=True)
        try:
            status = "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
                process.wait()
        # The file is committed, so it should not carry this machine's paths.
        output = log.read_text(errors="replace").replace(f"{ROOT}/", "").replace(sys.prefix, "<python>").strip()
        result = {"status": status, "seconds": round(time.monotonic() - started), "summary": output.rpartition("\n")[2]}
        if status != "passed":
            result["output"] = output[-_LOG_TAIL:]
        if measured.exists():
            parts = json.loads(measured.read_text())
            result |= {name: parts[name] for name in ("steps", "floors", "ops", "features") if parts[name]}
        for plot in Path(scratch).glob("*.png"):
            shutil.copy(plot, plots / f"gpu{plot.name.removeprefix(measured.stem)}")
    print(output)
    return result


def run_stages(chosen: Mapping[str, Sequence[str]], path: Path, seconds: float = STAGE_SECONDS) -> bool:
    """Add the stages' results to the file, and say whether all of them passed."""
    report: dict[str, Any] = provenance() | {"stages": {}}
    if path.exists():
        report["stages"] = json.loads(path.read_text())["stages"]
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, arguments in chosen.items():
        print(f"=== {name}", flush=True)
        report["stages"][name] = run_stage(arguments, seconds, path.parent)
        path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    for name in chosen:
        print(f"{name:28}{report['stages'][name]['status']:11}{report['stages'][name]['summary']}")
    print(f"The results are in {path}")
    return all(report["stages"][name]["status"] == "passed" for name in chosen)


def main() -> int:
    known = stages()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "results", help="the folder for the results file")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(known)}")
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA GPU, and torch finds none. Nothing was checked.", file=sys.stderr)
        return 1
    # Stages that run singly on the same card, torch and code gather in one file.
    about = provenance()
    name = re.sub(
        r"[^a-z0-9.]+", "-", f"{about['card']['name']} torch {torch.__version__} {about['code_hash']}".lower()
    )
    return 0 if run_stages({stage: known[stage] for stage in args.stages or known}, args.out / f"{name}.json") else 1


if __name__ == "__main__":
    raise SystemExit(main())
