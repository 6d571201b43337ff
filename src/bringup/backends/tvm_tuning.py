"""The pipeline `tuned`: fusion, a layout that vectorises, and one generic schedule for every CPU kernel.

TVM's default pipeline leaves each kernel as plain nested loops on one thread. Nothing here is searched for,
so a compile stays quick. Reproducers hold copies of these functions, so they follow the rule in scripts.py.
"""

from typing import Any


def schedule_block(schedule: Any, block: Any) -> None:
    """Share the outer loops among threads, and compute a small tile of the result in vector registers."""
    import math

    loops = schedule.get_loops(block)
    variables = schedule.get(block).iter_vars
    sizes = [getattr(schedule.get(loop).extent, "value", 0) for loop in loops]  # 0 if it is dynamic.
    if len(loops) != len(variables) or any(variable.iter_type not in (0, 2) for variable in variables):
        return  # It is not a plain map or reduction.
    spatial = [at for at, variable in enumerate(variables) if variable.iter_type == 0]
    reduced = [loop for at, loop in enumerate(loops) if at not in spatial]
    outer = [loops[at] for at in spatial]
    tile: list[Any] = []
    wide = [at for at in spatial if sizes[at] > 1]
    for at, most in zip(reversed(wide), (16, 4) if reduced else (16,), strict=False):
        factor = max(size for size in range(1, most + 1) if sizes[at] % size == 0)
        outer[spatial.index(at)], inner = schedule.split(loops[at], [None, factor])
        tile.insert(0, inner)
    if not outer:
        return
    schedule.reorder(*outer, *reduced, *tile)
    fused = schedule.fuse(*outer)
    if not 0 < math.prod(sizes) < 1 << 15:  # Waking the threads costs more than a small kernel does.
        schedule.parallel(fused)
    if not tile:
        return
    for loop in tile[:-1]:
        schedule.unroll(loop)
    schedule.vectorize(tile[-1])
    if reduced:
        schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), fused)
        schedule.decompose_reduction(block, reduced[0])


def schedule_kernel(function: Any) -> Any:
    from tvm.s_tir import Schedule

    schedule = Schedule(function)

    def attempt(change: Any, block: Any) -> None:
        """TVM refuses a step that it cannot prove safe, and may have made some before it."""
        nonlocal schedule
        trial = schedule.copy()
        try:
            change(trial, block)
        except Exception:
            return
        schedule = trial

    def inline_unless_reduced(trial: Any, block: Any) -> None:
        readers = map(trial.get, trial.get_consumers(block))
        if all(variable.iter_type == 0 for reader in readers for variable in reader.iter_vars):
            trial.compute_inline(block)

    for change in (inline_unless_reduced, schedule_block):
        try:
            blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
        except Exception:  # A kernel that was written by hand has no such blocks.
            return function
        for block in blocks:
            attempt(change, block)
    return schedule.mod["main"]


def tune_tvm(module: Any) -> Any:
    import contextlib

    import tvm
    from tvm import relax

    # Some operators cannot follow a change of layout. The schedule still helps.
    with contextlib.suppress(Exception):
        module = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
    for dispatch in (relax.backend.DispatchSampling, relax.backend.DispatchSortScan):
        module = dispatch()(module)
    module = relax.get_pipeline("zero")(module)
    for name, function in module.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc):
            module[name] = schedule_kernel(function)
    return module


TUNING = (schedule_block, schedule_kernel, tune_tvm)
