"""Takes one safeguard after another out of a copy of the engine. The model must notice each.

Usage: mutants.py [NAME...]
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

COPY = Path("target/mutants")
BUILT_FROM = ["Cargo.toml", "Cargo.lock", "benches", "config", "src", "tests/released"]
TEST = ["cargo", "test", "--locked", "--lib", "--target-dir", ".."]
HISTORIES = "10000"
SWITCH = """
pub(crate) static MUTANT: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("MUTANT").unwrap_or_default());
"""


class Mutant(NamedTuple):
    """With `name` in the variable MUTANT, the expression `sound` in `file` becomes `faulty`."""

    name: str
    file: str
    sound: str
    faulty: str


MUTANTS = [
    Mutant(
        "next-range-always-subtracted",
        "jobs/source/scan.rs",
        "self.is_between_buckets(boundary, &pages)?",
        "true",
    ),
    Mutant(
        "skipping-scan-walked-once",
        "jobs/engine/shard.rs",
        "(may_skip_keys && sweep.plan.makes_changes)",
        "false",
    ),
    Mutant(
        "backward-cursor-followed",
        "jobs/source/layout.rs",
        "(position > from && cursor >> bits == 0)",
        "true",
    ),
    Mutant(
        "done-before-replicas",
        "jobs/engine/replication.rs",
        "info.replicas().any(|link| !link.has(head))",
        "false",
    ),
    Mutant(
        "journalled-keys-pass-protect",
        "jobs/engine/gate.rs",
        "unprotected(waiting, &protect, round)",
        "if self.job.recorder.record().ledger.has_doubts() { waiting }"
        " else { unprotected(waiting, &protect, round) }",
    ),
    Mutant(
        "protect-not-checked-at-send",
        "jobs/engine/gate.rs",
        "Arc::ptr_eq(&clearance.protect, &job.protection())",
        "true",
    ),
    Mutant(
        "kept-keys-restored",
        "backup/reader.rs",
        "self.survey.fate(place) != Fate::Kept",
        "true",
    ),
    Mutant(
        "unsettled-keys-count-as-deleted",
        "backup/survey.rs",
        "self.unsettled.contains(&place.frame)",
        "false",
    ),
    Mutant("doubtful-keys-replace", "jobs/operation/restore.rs", "!item.is_in_doubt", "true"),
    Mutant("older-records-restored", "backup/reader.rs", "!is_superseded", "true"),
    Mutant("torn-tail-is-damage", "backup/survey.rs", "damage.start >= survey.synced", "false"),
    Mutant("backup-not-synced", "jobs/state/recorder.rs", "backup.sync()", "Ok(())"),
    Mutant("moved-file-not-noticed", "disk/appender.rs", "!self.file.is_in_place()", "false"),
    Mutant(
        "restore-evicts",
        "jobs/operation/restore.rs",
        "self.await_memory(items, &mut outcomes, connection).await",
        "Ok(())",
    ),
    Mutant("room-not-reserved", "disk/appender.rs", "needed > end.allocated_to", "false"),
    Mutant("journal-not-synced", "jobs/state/recorder.rs", "journal.sync()", "Ok(())"),
    Mutant(
        "limit-reserve-not-forfeited", "jobs/state/recovery.rs", "ledger.forfeit_reserve()", "0"
    ),
    Mutant(
        "stop-waits-for-the-server",
        "jobs/run/supervisor.rs",
        "is_awaited.then(|| now - *self.stopping_since.get_or_insert(now))",
        "None",
    ),
    Mutant("own-deletes-count-as-gone", "jobs/engine/sweep.rs", "*looks_changed -= own_work", "()"),
]


def write_copy() -> None:
    tree = COPY / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    for name in BUILT_FROM:
        (shutil.copytree if Path(name).is_dir() else shutil.copy)(name, tree / name)
    for name, file, sound, faulty in MUTANTS:
        path = tree / "src" / file
        source = path.read_text()
        if source.count(sound) != 1:
            sys.exit(f"{name}: src/{file} must have `{sound}` exactly once")
        switched = f'(if *crate::MUTANT == "{name}" {{ {faulty} }} else {{ {sound} }})'
        path.write_text(source.replace(sound, switched))
    with (tree / "src/lib.rs").open("a") as library:
        library.write(SWITCH)


def first_failure(mutant: str) -> str | None:
    """Plays the histories, and gives the seed and the check of one that fails."""
    settings = {**os.environ, "MUTANT": mutant, "HISTORIES": HISTORIES}
    for test in ["through_any_mishaps", "through_a_crash_at_every_step"]:
        played = subprocess.run(
            [*TEST, test],
            check=False,
            cwd=COPY / "tree",
            env=settings,
            capture_output=True,
            text=True,
        )
        if played.returncode != 0:
            found = re.search(
                r"panicked at [^\n]*\n([^\n]{0,90}).*in the history of (seed \d+)",
                played.stdout,
                re.DOTALL,
            )
            if not found:
                sys.exit(f"the model did not run:\n{played.stdout}{played.stderr}")
            return f"{found[2]}: {found[1]}"
    return None


def main() -> None:
    write_copy()
    if failure := first_failure(""):
        sys.exit(f"the engine fails with every safeguard in place, at {failure}")
    unnoticed = []
    for name in sys.argv[1:] or [mutant.name for mutant in MUTANTS]:
        failure = first_failure(name)
        print(f"{name:34} {failure or 'NOT NOTICED'}", flush=True)
        if not failure:
            unnoticed.append(name)
    if unnoticed:
        sys.exit(f"the model did not notice: {', '.join(unnoticed)}")


if __name__ == "__main__":
    main()
