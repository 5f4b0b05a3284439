"""Coverage-guided fuzzing of the core with atheris. The corpus and any failing input are kept in .cache/fuzz."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

from tests.harness.wires import WIRES
from tests.stress import Report

# Each target's part of the time.
_SHARES = {"splitter": 1, "think": 1, "carry": 1, "readers": 3, "turn": 14}
_FOLDER = Path(".cache/fuzz")


def run(seconds=300, only="", seed=1):
    report = Report({}, [])
    shares = {name: share for name, share in _SHARES.items() if only in name}
    for name, share in shares.items():
        limit = max(seconds * share // sum(shares.values()), 1)
        # A process each: libFuzzer exits when it is done. `-timeout` is what finds a hang.
        options = [f"-max_total_time={limit}", f"-seed={seed}", "-timeout=10", f"-artifact_prefix={_FOLDER}/{name}-"]
        log = subprocess.run([sys.executable, "-m", __name__, name, *options], capture_output=True, text=True)
        progress = re.findall(r"#(\d+)\s+\w+\s+cov: (\d+)", log.stderr) or [(0, 0)]
        report.figures[name] = "{} inputs, {} edges".format(*progress[-1])
        if log.returncode:
            report.problems.append(f"{name}: {log.stdout[-3000:]}{log.stderr[-500:]}")
    return report


def _fuzz(name, *options):
    import atheris

    with atheris.instrument_imports(include=["unstall"]):
        from tests.stress import targets

    corpus, words = _FOLDER / name, _FOLDER / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(_seeds(name)):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in token.encode()) for token in targets.TOKENS)
    words.write_text("".join(f'"{token}"\n' for token in escaped))
    atheris.Setup([name, str(corpus), f"-dict={words}", *options], targets.TARGETS[name])
    atheris.Fuzz()


def _seeds(name):
    if name == "readers":
        bodies = [wire.reply("Hm.", "<think>a</think> b", calls=[("run", json.dumps({}))]).body for wire in WIRES]
        return [re.sub(rb"event: .*\n|data: ", b"", body) for body in bodies]
    return [random.Random(number).randbytes(150) for number in range(100)]


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])
