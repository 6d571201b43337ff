"""The list of commands, under their headings in the help. Each names the function of its job."""

import pkgutil

from bringup.frame.declaration import Job, job_of

COMMANDS = {
    "Find and fix what is wrong": {
        "check": "diagnosis.check:check",
        "diagnose": "diagnosis.job:diagnose",
        "repair": "workarounds.job:repair",
        "compare": "precision.job:compare",
        "profile": "profiling.job:profile",
    },
    "Test a compiler": {
        "sweep": "sweeping.job:sweep",
        "fuzz": "fuzzing.job:fuzz",
        "bisect": "bisecting.job:bisect",
        "upgrade": "upgrading.job:upgrade",
    },
    "Look at and edit a model": {
        "inspect": "editing.inspect:inspect",
        "extract": "editing.extract:extract",
        "convert": "editing.convert:convert",
        "rewrite": "editing.rewrite:rewrite",
    },
    "Deploy": {
        "offload": "offloading.job:offload",
        "compile": "deployment.compile:compile",
        "run": "deployment.run:run",
        "device prepare": "deployment.prepare_device:prepare_device",
        "backends": "deployment.list_backends:list_backends",
    },
}
PLACES = {name: place for commands in COMMANDS.values() for name, place in commands.items()}


def job_named(name: str) -> Job:
    return job_of(pkgutil.resolve_name(f"bringup.{PLACES[name]}"))
