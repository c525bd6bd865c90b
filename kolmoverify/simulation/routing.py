"""Choose a sweep's route, and how much it takes at once, so that its memory stays fixed."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from kolmoverify import memory
from kolmoverify.fusion import LANES, Routine, Unsupported, back_end, padded
from kolmoverify.noise import GROUP, BrownianPaths
from kolmoverify.simulation.block import Route
from kolmoverify.simulation.course import Course
from kolmoverify.simulation.rehearsal import rehearse
from kolmoverify.simulation.routes import CompiledRoute, EagerRoute


class Room(NamedTuple):
    """The `entries` of a block's state and of a chunk's noise or kept states, and the `nodes` that
    one launch evaluates, which take about a tenth of a second."""

    state_entries: int
    chunk_entries: int
    nodes: float


CPU_ROOM = Room(state_entries=2**18, chunk_entries=2**20, nodes=2.0**33)
# A chunk, its coarser grids and the temporaries of drawing it take about a quarter of this.
DEVICE_BYTES_PER_ENTRY, MOST_DEVICE_ENTRIES, DEVICE_NODES = 512, 2**27, 2.0**40
MOST_CHUNK_STEPS = 2**12
COPIES = 8  # of the least chunk of noise, in the temporaries of drawing and using it
KEPT_CHUNK_STEPS = 32  # a kernel wants many steps per launch, and an eager step many paths per call


def choose_route(course: Course, brownian: BrownianPaths, paths: int) -> Route:
    """Compiles the steps that these paths repay, however many ranks share them."""
    width, itemsize = course.normals_per_step, brownian.normals.dtype.itemsize
    what, least = f"a step with {width:,} numbers per path", LANES * GROUP * width * itemsize
    memory.require(what, COPIES * least, course.runtime.device, "use fewer dimensions, or no areas")
    planned = [s.routine(course.grid(track), paths) for track, s in enumerate(course.steppers)]
    routines = {
        track: routine
        for track, routine in enumerate(planned)
        if routine and _passes_alone(course, track, routine, brownian)
    }
    if routines:
        try:
            route = CompiledRoute(course, brownian, routines)
            if back_end(course.runtime).checks_every_kernel:
                _rehearse_once(route, routines)
            return route
        except Unsupported as reason:
            for track in routines:
                course.steppers[track].compiler.give_up(reason)
    return EagerRoute(course, _with_quickest_normals(course, brownian, paths))


def _passes_alone(course: Course, track: int, routine: Routine, brownian: BrownianPaths) -> bool:
    stepper = course.steppers[track]
    if not stepper.compiler.routines:  # it failed on another track
        return False
    if id(routine) not in stepper.compiler.rehearsed:
        try:
            alone = Course([stepper], [course.grid(track)], [()])
            _rehearse_once(CompiledRoute(alone, brownian, {0: routine}), {0: routine})
        except Unsupported as reason:
            stepper.compiler.give_up(reason)
            return False
        stepper.compiler.rehearsed.add(id(routine))
    return True


def _rehearse_once(route: CompiledRoute, routines: dict[int, Routine]) -> None:
    course, brownian = route.course, route.brownian
    rehearsed = course.steppers[next(iter(routines))].compiler.rehearsed
    kernel = (route.outline, *map(id, routines.values()))
    if kernel not in rehearsed:
        # Where only the step is in doubt, a kernel may draw the eager route's normals too.
        is_trusted = not back_end(course.runtime).checks_every_kernel
        normals = replace(brownian.normals, compiled=is_trusted)
        rehearse(route, EagerRoute(course, replace(brownian, normals=normals)))
        rehearsed.add(kernel)


def _with_quickest_normals(course: Course, brownian: BrownianPaths, paths: int) -> BrownianPaths:
    compiler, plain = course.steppers[0].compiler, brownian.normals
    normals = paths * len(course.finest) * course.normals_per_step
    if not compiler.noise_repays(len(course.sources), normals):
        return brownian
    compiled, request = replace(plain, compiled=True), (0, range(GROUP), range(LANES), 1)
    if "noise" not in compiler.rehearsed:
        try:
            drawn = compiled.draw(*request)
            is_in_doubt = back_end(course.runtime).checks_every_kernel
            if is_in_doubt and not torch.allclose(drawn, plain.draw(*request), atol=1e-5):
                raise Unsupported("it gives other normals")
        except Unsupported as reason:
            compiler.give_up_noise(reason)
            return brownian
        compiler.rehearsed.add("noise")
    return replace(brownian, normals=compiled)


def block_sizes(route: Route, like: torch.Tensor, paths: int) -> tuple[int, int]:
    """The paths in a block, and the finest steps in a chunk, for a job of that many paths."""
    course, room = route.course, _room(like.device)
    width = max(course.normals_per_step, like.shape[1])
    eager = [track for track in range(len(course.steppers)) if track not in route.compiled]
    if eager:
        loads = [course.steppers[track].workload(course.grid(track).longest) for track in eager]
        most = room.chunk_entries // GROUP // max(width, *(load.widest for load in loads))
    elif any(course.keep):
        most = room.chunk_entries // width // min(len(course.finest), KEPT_CHUNK_STEPS)
    else:
        most = room.state_entries // like.shape[1]
    if not eager:
        most = max(most, 2 * LANES * course.runtime.threads)
    # An odd count of vectors keeps the rows from competing for the same cache sets.
    block = min((most // LANES | 1) * LANES, padded(paths))
    steps: float = MOST_CHUNK_STEPS
    if eager or any(course.keep):
        steps = min(steps, room.chunk_entries / width / block)
    if isinstance(route, CompiledRoute):
        steps = min(steps, room.nodes / route.work / block)
    return block, 2 ** round(math.log2(max(GROUP, steps)))


def _room(device: torch.device) -> Room:
    if device.type == "cpu":
        return CPU_ROOM
    entries = min(MOST_DEVICE_ENTRIES, memory.free_bytes(device) // DEVICE_BYTES_PER_ENTRY)
    return Room(entries // GROUP, entries, DEVICE_NODES)
