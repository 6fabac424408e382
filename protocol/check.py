"""Has Spin check each model, and then each again with one of its rules taken out, which must give an error."""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
# A model with its switches, and the rules that it needs.
CASES = {
    ("calls",): [
        "ROWS_BEFORE_THE_SIGNAL",
        "ANSWER_WHILE_WAITING",
        "TAKEN_ONCE_ANSWERED",
        "SEND_AGAIN",
        "THE_SAME_SPAN",
        "VOTE_WHEN_ANSWERED",
    ],
    ("service",): ["WAIT_FOR_THE_ANSWER", "HOLD_THE_SLOT"],
    ("generations", "JOIN", "MOVE"): [
        "VERDICTS",
        "THE_SECOND_VERDICT",
        "NUMBERED_VERDICTS",
        "GIVE_UP_AT_ONCE",
        "THE_SPONSORS_WORD",
        "DONE_MARKS",
        "DONE_AFTER_THE_LAST_CALL",
        "LOSSES_KEPT_APART",
        "OFFER_WHEN_HELD",
        "FREE_WHEN_RETIRED",
        "A_HOLDER_FOR_EACH_EXPERT",
    ],
    ("generations", "JOIN", "LEAVE"): [
        "STAY_WHILE_IDLE",
        "IDLE_AGAIN",
        "IDLE_IN_THE_HALF_MADE",
        "LEAVE_UNDER_THE_LOCK",
        "FRESH_HEAPS",
    ],
    ("generations", "JOIN", "ANOTHER"): ["THE_LOCK", "CALLING_OFF"],
    ("generations", "JOIN", "P=4"): [],
    ("generations", "MOVE", "FICKLE"): ["KEEP_WHAT_IS_OFFERED"],
    ("generations", "ANOTHER", "LEAVE", "SPLIT"): ["LOST_IN_THE_RETIRING"],
    ("models",): ["SERVE_EVERY_MODEL", "THE_WAITERS_SPAN"],
}


def search(model: str, *switches: str) -> tuple[bool, int]:
    """Whether there is an error, and the states that were visited."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: str | Path) -> str:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{command[0]} failed on {model}.\n{done.stdout}{done.stderr}")
            return done.stdout

        run("spin", *(f"-D{each}" for each in switches), "-a", FOLDER.resolve() / f"{model}.pml")
        # A search that ends at its first error is quicker than the optimizer.
        level = "-O0" if any(each.startswith("WITHOUT_") for each in switches) else "-O1"
        run("cc", level, "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=4096", "-o", "pan", "pan.c")
        output = run("./pan", "-E", "-n", "-m10000", "-w24")
    error, states = "errors: 0" not in output, re.search(r"(\S+) states, stored", output)
    if not states or (not error and re.search("not completed|too small|reached -DMEMLIM", output)):
        raise RuntimeError(f"The search of {model} did not finish.\n{output}")
    return error, int(float(states[1]))


def holds(case: tuple[str, ...], rule: str | None) -> bool:
    error, states = search(*case, *[f"WITHOUT_{rule}"] * bool(rule))
    name = " ".join([*case, *["without", str(rule)] * bool(rule)])
    print(f"{name}: {'an error' if error else 'no error'} in {states:,} states", flush=True)
    return error == bool(rule)


def main() -> None:
    named = {rule for file in FOLDER.glob("*.pml") for rule in re.findall(r"WITHOUT_(\w+)", file.read_text())}
    if forgotten := named.difference(*CASES.values()):
        sys.exit(f"No case takes out {', '.join(sorted(forgotten))}.")
    runs = [(case, rule) for case, rules in CASES.items() for rule in (None, *rules)]
    with ThreadPoolExecutor(2) as pool:
        if not all(list(pool.map(holds, *zip(*runs, strict=True)))):
            sys.exit("A model has an error, or has none without one of its rules.")


if __name__ == "__main__":
    main()
