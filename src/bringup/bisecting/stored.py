"""A reproducer's folder as what is bisected: its expected outputs, its fault, and its bug report."""

import hashlib
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bringup.comparison.first_check import ModelCheck
from bringup.diagnosis.manifest import MANIFEST, read_manifest
from bringup.errors import InputError, UsageError
from bringup.output import atomic_write
from bringup.search.failure import Failure
from bringup.search.sameness import plain_words
from bringup.text import quote, shorten
from bringup.values.compare import agree
from bringup.values.npz import read_npz

_ISSUE = "issue.md"
_QUOTED = 300  # A bug report has at least so many letters of an error.
_AGAIN = "Run `bringup diagnose` again, or give the model's file."


@dataclass(frozen=True)
class StoredReproducer:
    folder: Path
    backend: str
    kind: str

    def with_expected(self, check: ModelCheck) -> ModelCheck:
        """The reference that the fault was found with may not be this job's, so its answers are used."""
        sample = check.samples[0]
        policy = check.policy
        path = self.folder / "expected.npz"
        expected = dict(sample.case.expected)
        try:
            stored = read_npz(path)
            for name, value in sample.case.expected.items():
                if isinstance(value, np.ndarray):  # numpy stores the types that it lacks as raw bytes.
                    is_raw = stored[name].dtype.kind == "V"
                    expected[name] = stored[name].view(value.dtype) if is_raw else stored[name]
        except KeyError as error:
            raise InputError(f"{path} lacks the output {quote(error.args[0])}. {_AGAIN}") from None
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, InputError):
            raise InputError(f"{path} is damaged. {_AGAIN}") from None
        if not all(agree(own, expected[name], policy.tolerance) for name, own in sample.case.checked.items()):
            # Rounding is measured on this job's reference, whose whole error would pass for it.
            policy = replace(policy, excuses_drift=False, allows_widening=False)
        sample = replace(sample, case=replace(sample.case, expected=expected))
        return replace(check, samples=[sample], policy=policy)

    def require_same_fault(self, build: str, failure: Failure) -> None:
        """An old release may well refuse the model for a reason of its own, which is not what was filed."""
        issue = self.folder / _ISSUE
        report = issue.read_text(errors="replace") if issue.is_file() else failure.message
        words = plain_words(failure.message[:_QUOTED]) if failure.words else []
        if failure.kind != self.kind or not all(word in report for word in words):
            raise UsageError(
                f"The bad end, {build}, does not fail as the reproducer says ({self.kind}), but with "
                f"{failure.kind}: {shorten(failure.message, 300).rstrip('.')}. Give another --bad. "
                "To bisect this other failure, give model.onnx and --inputs in the folder's place."
            )

    def add_to_issue(self, topic: str, text: str) -> Path:
        """Put a section in the bug report, in the place of an earlier one on the topic if nobody edited that.

        Raises OSError or UsageError if the folder cannot be written.
        """
        issue = self.folder / _ISSUE
        report = issue.read_bytes()
        start = b"<!-- bringup bisect %b " % topic.encode()
        body = text.encode(errors="backslashreplace")
        section = b"%b%b -->\n%b<!-- end -->\n" % (start, _digest(body), body)
        earlier = re.finditer(re.escape(start) + rb"(\w+) -->\n(.*?)<!-- end -->\n", report, re.S)
        if ours := next((found for found in earlier if found[1] == _digest(found[2])), None):
            report = report[: ours.start()] + section + report[ours.end() :]
        else:
            report += (b"\n" if report.endswith(b"\n") else b"\n\n") + section
        with atomic_write(issue) as file:
            file.write(report)
        # The digest in the manifest stays. No diagnosis would write this again, so none may remove it.
        return issue


def open_reproducer(folder: Path) -> StoredReproducer:
    if not (folder / MANIFEST).exists():
        inner = sorted(path.parent for path in folder.glob(f"*/{MANIFEST}"))
        way = f"Give one of those in it, such as {inner[0]}." if inner else "Give one, or a model's file."
        raise UsageError(f"{folder} is not a reproducer's folder. {way}")
    manifest = read_manifest(folder)
    if not (folder / "model.onnx").exists():
        raise UsageError(f"{folder} has no model.onnx. Only faults of ONNX backends can be bisected.")
    for name in ("inputs.npz", "expected.npz"):
        if not (folder / name).exists():
            raise UsageError(f"{folder} has no {name}. {_AGAIN}")
    return StoredReproducer(folder, manifest.backend, manifest.kind)


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest()[:12].encode()
