"""Tells Python's type tests from those of compiled code, by the bytecode of the frame that asks.

`isinstance` believes an object's `__class__`, and so does PyTorch's C++, which would then read a
stand-in as if it had a tensor's memory. So only Python code is told the class that one stands for.
"""

from __future__ import annotations

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FrameType


def is_users_type_test(frame: FrameType) -> bool:
    while frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    # JAX's operators leave the work to a stand-in only if they do not take it for an array.
    is_inner = frame.f_globals.get("__name__", "").startswith(("rowfold.", "jax."))
    if is_inner and frame.f_code.co_name != "isscalar":
        return False
    return frame.f_lasti in _type_tests(frame.f_code)


@lru_cache(1024)
def _type_tests(code: CodeType) -> frozenset[int]:
    """The offsets of `isinstance(...)`, of class patterns, and of `.__class__`."""
    instructions, offsets = [*dis.get_instructions(code)], set()
    for n, each in enumerate(instructions):
        if each.opname == "MATCH_CLASS" or (each.opname, each.argval) == ("LOAD_ATTR", "__class__"):
            offsets.add(each.offset)
        elif each.opname == "CALL" and _callee(instructions, n) == "isinstance":
            before = instructions[n - 1]  # where Python 3.11 makes the call once the code is warm
            offsets |= {each.offset, before.offset if before.opname == "PRECALL" else each.offset}
    return frozenset(offsets)


def _callee(instructions: Sequence[dis.Instruction], call: int) -> object:
    """The name that was loaded just below a call's arguments."""
    pushed = 0
    for n in range(call, -1, -1):
        each = instructions[n]
        # Of a conditional expression's two values, only one is pushed.
        skips = each.opname == "JUMP_FORWARD"
        pushed += -1 if skips else dis.stack_effect(each.opcode, each.arg, jump=False)
        if pushed >= 0:
            return each.argval
    return None
