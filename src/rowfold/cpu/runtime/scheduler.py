"""The emitted code that runs a job's steps and shares their tasks between threads.

Tasks are cut by shape alone, so results do not depend on who runs them. The caller works too, and
waits only for tasks that have begun: a worker that wakes late or never costs nothing. A second
caller that finds the pool busy works alone.
"""

from __future__ import annotations

from llvmlite import ir

from rowfold.cpu.codegen.atomics import (
    acquire,
    exchange,
    fetch_add,
    give_way,
    load,
    pause,
    release,
    store,
)
from rowfold.cpu.codegen.emitter import I64, element_type, lesser
from rowfold.cpu.codegen.memory import Cpu
from rowfold.cpu.runtime.float_mode import default_float_mode, has_raised
from rowfold.planning.job import OUT_OF_RANGE
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import BOOL, INT32, INT64, DType

# Byte offsets on the board that threads share, grouped by cache line.
_BUSY, THREADS, PARALLEL, MOST_THREADS, THREAD_NUMBER, JOIN = 0, 8, 16, 24, 32, 40
_TICKET, _STEP, _SLOTS, _TEAM, _QUEUES = 128, 136, 144, 152, 160
_INSIDE, _STATUS = 256, 264
SEATS, SEAT = 384, 128
# Within each thread's seat.
_NEXT, _END, _ASLEEP, LOCK = 0, 8, 64, 72
# Within a step: its kernel, task count, most threads worth using, whether tasks must start in order,
# the floating-point exceptions that fail it, a count of the numbers that follow, and those.
_STEP_KERNEL, _STEP_TASKS, _STEP_THREADS, _STEP_IN_ORDER = 0, 8, 16, 24
_STEP_WATCHED, _STEP_COUNT, _STEP_NUMBERS = 32, 40, 48

_EAGER = 512  # pauses before a waiting thread starts to offer its core to others
_PAUSES = 32  # between offers
_PATIENCE = 2048  # pauses before a worker sleeps: about 0.1 ms


def _call(k: Cpu, address: Value, *words: Scalar, result: DType = INT64) -> Value:
    signature = ir.FunctionType(element_type(result), [I64] * len(words))
    function = k.builder.inttoptr(address.ref, signature.as_pointer())
    return k.index(Value(k, result, k.builder.call(function, [k.index(w).ref for w in words])))


def _seat(board: Value, number: Value) -> Value:
    return board + SEATS + number * SEAT


def _spin(k: Cpu, spins: Value) -> None:
    pause(k)
    with k.when((spins > _EAGER) & (primitive("rem", spins, _PAUSES) == 0)):
        give_way(k)


def _run_task(k: Cpu, step: Value, slots: Value, task: Value) -> Value:
    """0 if all is well."""
    status = _call(k, load(k, step + _STEP_KERNEL), slots, step + _STEP_NUMBERS, task)
    return select(has_raised(k, load(k, step + _STEP_WATCHED)), OUT_OF_RANGE, status)


def _drain(k: Cpu, board: Value, seat: Scalar) -> None:
    """Run tasks from this thread's own queue, then from the others, until one fails."""
    step, slots, queues = (load(k, board + field) for field in (_STEP, _SLOTS, _QUEUES))
    with default_float_mode(k, load(k, step + _STEP_WATCHED)), k.loop(0, queues) as turn:
        queue = _seat(board, primitive("rem", turn + seat, queues))
        end = load(k, queue + _END)
        with k.as_long_as(lambda: (load(k, queue + _NEXT) < end) & (load(k, board + _STATUS) == 0)):
            task = fetch_add(k, queue + _NEXT, 1)
            with k.when(task < end):  # once claimed it must run, as a later one may wait for it
                status = _run_task(k, step, slots, task)
                with k.when(status != 0):
                    store(k, board + _STATUS, status)


def _post(k: Cpu, board: Value, step: Value, slots: Value, team: Value) -> None:
    tasks = load(k, step + _STEP_TASKS)
    queues = select(load(k, step + _STEP_IN_ORDER) != 0, 1, team)
    with k.loop(0, queues) as seat:
        store(k, _seat(board, seat) + _NEXT, primitive("quot", tasks * seat, queues))
        store(k, _seat(board, seat) + _END, primitive("quot", tasks * (seat + 1), queues))
    store(k, board + _STEP, step)
    store(k, board + _SLOTS, slots)
    store(k, board + _TEAM, team)
    store(k, board + _QUEUES, queues)


def _with_own_workers(k: Cpu, board: Value, team: Value) -> None:
    fetch_add(k, board + _TICKET, 1)  # odd while workers may join
    with k.loop(1, team) as seat:
        asleep = _seat(board, seat) + _ASLEEP
        with k.when(load(k, asleep) != 0), k.when(exchange(k, asleep, 0) != 0):
            release(k, load(k, _seat(board, seat) + LOCK))
    _drain(k, board, 0)
    fetch_add(k, board + _TICKET, 1)
    spins = k.variable(k.index(0))
    with k.as_long_as(lambda: load(k, board + _INSIDE) != 0):
        spins.set([spins.get()[0] + 1])
        _spin(k, *spins.get())


def _share(k: Cpu, board: Value, team: Value, borrows: Value) -> None:
    parallel, lendable = load(k, board + PARALLEL), k.variable(k.index(0))
    with k.when((borrows != 0) & (parallel != 0)):
        lendable.set([_call(k, load(k, board + MOST_THREADS), result=INT32)])
    with k.when(lendable.get()[0] >= team):
        # A team of the default size, since OpenMP ends the threads that a smaller one omits.
        _call(k, parallel, load(k, board + JOIN), board, 0, 0)
    with k.when(lendable.get()[0] < team):
        _with_own_workers(k, board, team)


def run(k: Cpu, board: Value, call: Value, slot_count: Value, borrows: Value) -> Value:
    """`call` holds the slots, then the steps, then a zero. Returns 0 if all is well."""
    place, status = k.variable(call + 8 * slot_count), k.variable(k.index(0))

    def has_work() -> Value:
        return (status.get()[0] == 0) & (load(k, place.get()[0] + _STEP_KERNEL) != 0)

    with k.as_long_as(has_work):
        (step,) = place.get()
        team = lesser(load(k, step + _STEP_THREADS), load(k, board + THREADS))
        alone = k.variable(k.index(1))
        with k.when(team > 1):
            alone.set([exchange(k, board + _BUSY, 1)])
        with k.when(alone.get()[0] == 0):
            _post(k, board, step, call, team)
            _share(k, board, team, borrows)
            with k.when(load(k, board + _STATUS) != 0):
                status.set([exchange(k, board + _STATUS, 0)])
            store(k, board + _BUSY, 0)
        tasks, task = load(k, step + _STEP_TASKS), k.variable(k.index(0))
        with (
            k.when(alone.get()[0] != 0),
            default_float_mode(k, load(k, step + _STEP_WATCHED)),
            k.as_long_as(lambda: (task.get()[0] < tasks) & (status.get()[0] == 0)),
        ):
            status.set([_run_task(k, step, call, *task.get())])
            task.set([task.get()[0] + 1])
        place.set([step + _STEP_NUMBERS + 8 * load(k, step + _STEP_COUNT)])
    return status.get()[0]


def join(k: Cpu, board: Value) -> None:
    """What a borrowed OpenMP thread does."""
    seat = _call(k, load(k, board + THREAD_NUMBER), result=INT32)
    with k.when(seat < load(k, board + _TEAM)):
        _drain(k, board, seat)


def serve(k: Cpu, board: Value, seat: Value) -> None:
    """What one of the pool's own workers does, for ever."""
    place, served, idle = _seat(board, seat), k.variable(k.index(0)), k.variable(k.index(0))
    with k.as_long_as(lambda: k.constant(True, BOOL)):
        ticket = load(k, board + _TICKET)
        with k.when((ticket & 1 != 0) & (ticket != served.get()[0])):
            served.set([ticket])
            fetch_add(k, board + _INSIDE, 1)
            still_open = load(k, board + _TICKET) == ticket
            with k.when(still_open & (seat < load(k, board + _TEAM))):
                _drain(k, board, seat)
                idle.set([k.index(0)])
            fetch_add(k, board + _INSIDE, -1)
        idle.set([idle.get()[0] + 1])
        _spin(k, *idle.get())
        with k.when(idle.get()[0] > _PATIENCE):
            exchange(k, place + _ASLEEP, 1)
            # Work posted just before that flag went up would not wake this thread.
            sleeps = k.variable(k.constant(True, BOOL))
            with k.when(load(k, board + _TICKET) != ticket):
                sleeps.set([exchange(k, place + _ASLEEP, 0) == 0])
            with k.when(*sleeps.get()):
                acquire(k, load(k, place + LOCK))
            idle.set([k.index(0)])
