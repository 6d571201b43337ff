"""The result of `bisect`, on a terminal and as a section of a bug report."""

import os
from collections.abc import Callable

from bringup.bisecting.result import Bisection, BuildTrial
from bringup.report.console import Screen, short_path
from bringup.text import count, duration, listing, printable, shorten, without_paths


def print_bisection(result: Bisection) -> None:
    screen = Screen()
    screen.headline(result.verdict, _answer(result, str))
    screen.line(screen.fit(f"{result.kind} on {result.backend}: {result.message}", 2, 3), indent=2)
    rows = [(trial.build, trial.status, shorten(_remark(trial), 160)) for trial in result.trials]
    screen.table(("build", "result", ""), rows)
    screen.line((f"Tried {count(len(rows), 'build')} in {duration(result.seconds)}.", "dim"))
    if result.issue:
        screen.line(f"The answer is in {short_path(result.issue)}", wrap=False)
    screen.notes(result.notes)


def issue_section(result: Bisection) -> str:
    # Builds' paths often differ only in a folder, which `without_paths` alone would drop.
    builds = [trial.build for trial in result.trials]
    starts = (builds[0][: at + 1] for at, letter in enumerate(builds[0][:-1]) if letter == os.sep)
    shared = max((len(start) for start in starts if all(one.startswith(start) for one in builds)), default=0)

    def cell(text: str) -> str:
        text = shorten(printable(without_paths(text)), 200).replace("`", "'").replace("|", "/")
        return f"`{text}`" if text else ""

    def name(build: str) -> str:
        return cell(build[shared:])

    lines = [
        f"## Where the {result.looked_for} came in",
        "",
        f"{_answer(result, name)} The backend is {cell(result.backend)}.",
        "",
        "| Build | Result | Packages | Remark |",
        "|---|---|---|---|",
    ]
    for trial in result.trials:
        packages = ", ".join(f"{package} {number}" for package, number in trial.versions.items())
        lines.append(f"| {name(trial.build)} | {trial.status} | {cell(packages)} | {cell(_remark(trial))} |")
    return "\n".join(lines) + "\n\n"


def _remark(trial: BuildTrial) -> str:
    return trial.message if trial.status == "skipped" else trial.ran_as and f"ran as {trial.ran_as}"


def _answer(result: Bisection, name: Callable[[str], str]) -> str:
    thing = result.looked_for
    before = name(result.before)
    last = name(result.candidates[-1])
    if result.first is not None:
        return f"The {thing} is first in {last}. The one before it, {before}, does not have it."
    between = listing(map(name, result.candidates[:-1]))
    why = "could not be judged" if result.finished else "were not judged within the budget"
    return f"The {thing} came after {before}, and by {last}. Those between {why}: {between}."
