"""`run`: run a model or an artifact once, and keep its outputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bringup.backends.registry import BackendSpec
from bringup.comparison.samples import inputs_to_run
from bringup.deployment.result import RunResult, SimulatedRun
from bringup.deployment.session import Session, open_runnable
from bringup.errors import InputError, UsageError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings
from bringup.output import output_file
from bringup.text import listing, quote
from bringup.values.arrays import flatten
from bringup.values.decoders import carry_of, first_step, implied_inputs
from bringup.values.fit import InputSet, fit
from bringup.values.generate import InputGenerator
from bringup.values.given import SIZES_UNUSED, Inputs, OneInput, input_files, iter_inputs
from bringup.values.npz import write_npz
from bringup.values.read import RawInputs

_FROM_ARTIFACT = "The inputs were generated from their types and shapes alone."


def run(
    model: ModelSource,
    backend: BackendSpec | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    inputs: Inputs | None = None,
    values: str | Sequence[str] = (),
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    params: OneInput | None = None,
    timeout: float | None = None,
    memory_limit: float | None = None,
    steps: int | None = None,
    feed: Mapping[str, str] | None = None,
) -> RunResult:
    """Return a model's outputs, or the inner `values` named, and save them by name in the .npz `output`.

    `model` may be an artifact or a repaired folder, which name their backend; a model's is ort. Without
    `inputs`, they are those that `check` generates from the same seed. Raises RunError if the backend fails.
    With `steps`, the outputs are the last step's, and `tokens` holds those that a decoder chose.
    """
    settings = Settings(dims=dims or {}, shapes=shapes or {}, seed=seed, steps=steps, feed=feed or {})
    if steps and values:
        raise UsageError("Each step needs the model's own outputs. Leave out --value or --steps.")
    opened, chosen = runnable = open_runnable(model, backend, device, params, steps)
    path = None if output is None else output_file(output, [*opened.files, *input_files(inputs)])
    if path and path.suffix.lower() != ".npz":
        raise UsageError(f"The outputs are saved as an .npz file. Name it {path.stem}.npz.")
    carry = carry_of(opened.model, settings.feed) if steps else None
    with Session(runnable, None, values or None, timeout=timeout, memory_limit=memory_limit) as session:
        if inputs:
            optional = [*session.optional_inputs, *(implied_inputs(carry) if carry else ())]
            sample = _given(inputs, opened.model, optional, settings)
        elif opened.original and (chosen.takes == "fx" or opened.first_step):
            sample = InputSet("the example inputs", opened.original.example)
        elif not chosen.takes_parts:
            sample = InputGenerator(opened.model, settings.dims, settings.shapes).unchecked(
                seed, _FROM_ARTIFACT
            )
        else:
            sample = inputs_to_run(opened.model, seed, settings.dims, settings.shapes)
        if carry and steps:
            sample = replace(sample, feeds=first_step(opened.model, carry, sample.feeds))
            outputs = session.run_steps(steps - opened.first_step, sample.feeds, feed)
            if opened.first_step:  # Eager PyTorch has read the prompt, and chosen the first token.
                outputs["tokens"] = np.concatenate([sample.feeds[carry.tokens], outputs["tokens"]], -1)
        else:
            outputs = session.run(**sample.feeds)
        simulation = session.report(**sample.feeds)
    notes = [*opened.notes, *sample.notes, *([SIZES_UNUSED] if inputs and (dims or shapes) else [])]
    if path:
        write_npz(path, outputs)
        if empty := [quote(name) for name, value in outputs.items() if not flatten({name: value})]:
            notes.append(f"{listing(empty)}: empty, so not in the file.")
    facts = opened.label, session.backend, path, outputs, tuple(notes)
    return RunResult(*facts) if simulation is None else SimulatedRun(*facts, simulation)


def _given(inputs: Inputs, model: ir.Model, optional: Sequence[str], settings: Settings) -> InputSet:
    if isinstance(inputs, Mapping):
        return fit(RawInputs("inputs", inputs), model.graph, optional)
    samples = iter_inputs(inputs, model, settings.dims, settings.shapes, optional=optional)
    first = next(samples)
    if (second := next(samples, None)) is not None:
        raise InputError(
            f"The inputs hold several samples ({first.label}, {second.label}), and run takes one. "
            "Run it once for each."
        )
    return first
