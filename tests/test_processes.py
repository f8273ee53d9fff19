"""What only a fresh process can show: imports, the disk cache, threads, forks and signals."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rowfold.cpu.runtime.compiler import kernel_address

PREAMBLE = "import os, sys, threading, numpy as np, rowfold as rf\n"
SUM = "assert rf.sum(np.ones(1 << 20, np.float32)) == 1 << 20"


def start(code, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def test_import_is_light():
    heavy = {"torch", "triton", "numba", "gguf", "jax", "ml_dtypes"}
    assert finish(start(f"print(sorted({heavy} & sys.modules.keys()))")).strip() == "[]"


def test_default_thread_count():
    assert finish(start("print(rf.get_num_threads())", OMP_NUM_THREADS="3,1")).strip() == "3"


def test_cache_filled_by_two_at_once_then_reused_then_damaged(tmp_path):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    variables = {"NUMBA_CACHE_DIR": tmp_path, "OMP_NUM_THREADS": 2}
    for process in [start(SUM, **variables) for _ in range(2)]:
        finish(process)
    filled = stamps()
    finish(start(SUM, **variables))
    assert len(filled) >= 3 and stamps() == filled  # a kernel, the scheduler and the workers' loop
    sound = {path: path.read_bytes() for path in filled}
    for damage in (
        lambda old: old[:512] + bytes(512) + old[1024:],
        lambda old: old[:700] + bytes([old[700] ^ 1]) + old[701:],
        lambda old: old[: len(old) // 2],
        lambda old: b"",
        lambda old: next(other for other in sound.values() if other != old),
    ):
        for path, content in sound.items():
            path.write_bytes(damage(content))
        finish(start(SUM, **variables))
        assert all(path.read_bytes() != damage(content) for path, content in sound.items())


def test_kernels_are_told_apart_by_their_code():
    def returning(number):
        return lambda k, task: k.index(number)

    task = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    assert [task(kernel_address(returning(n), ()))(0, 0, 0) for n in (1, 2)] == [1, 2]


def test_numba_with_its_jit_disabled():
    finish(start(SUM, NUMBA_DISABLE_JIT=1, OMP_NUM_THREADS=2))


def test_no_writable_cache_folder():
    refuse = """
        from numba.core import caching
        def refuse(self): raise PermissionError
        caching._CacheLocator.ensure_cache_path = refuse
    """
    finish(start(textwrap.dedent(refuse) + SUM))


@pytest.mark.parametrize("library", ["np.asarray", "__import__('torch').from_numpy"])
def test_fork_after_threads_have_run(library):
    code = f"""
        x = {library}(np.random.default_rng(0).random(1 << 22, np.float32))
        before = float(rf.sum(x))
        if (child := os.fork()) == 0:
            os._exit(float(rf.sum(x)) != before or float(rf.max(x)) > 1)
        assert os.waitpid(child, 0)[1] == 0 and float(rf.sum(x)) == before
    """
    finish(start(code, OMP_NUM_THREADS=2))


def test_fork_while_another_thread_imports_and_compiles(tmp_path):
    code = f"""
        import signal, time
        x = np.ones((4, 64), np.float32)
        def compile_some():
            rf.rms_norm(x), rf.var(x, 0)
            import numba
            numba.njit(lambda n: n + 1)(1)
        (thread := threading.Thread(target=compile_some)).start()
        while thread.is_alive():
            time.sleep(0.02)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                {SUM}
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    assert "Exception" not in finish(start(code, NUMBA_CACHE_DIR=tmp_path, OMP_NUM_THREADS=2))


@pytest.mark.parametrize(
    "call",
    [
        "rf.sum(np.ones(9), dtype='bfloat16')",
        "rf.dequantize(rf.QuantizedTensor(np.zeros((1, 66), np.uint8), 'IQ2_XXS'))",
    ],
)
def test_fork_during_a_lazy_import(call):
    code = f"""
        import signal, time
        def pause(event, details):
            if event == "import" and details[0].startswith(("ml_dtypes.", "gguf.")):
                importing.set(), time.sleep(0.02)
        importing = threading.Event()
        sys.addaudithook(pause)
        threading.Thread(target=lambda: {call}).start()
        assert importing.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            {call}
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    finish(start(code))


def test_subnormals_are_kept_by_every_thread_whatever_its_mode():
    code = """
        import torch
        x = np.full((2048, 512), 1e-39, np.float32)
        expected = x.sum(1, dtype=np.float64).astype(np.float32).tobytes()
        assert torch.set_flush_denormal(True)  # before any worker starts and inherits it
        for _ in range(10):
            assert rf.sum(x, 1).tobytes() == expected
            assert rf.sum(x[:1], 1).tobytes() == expected[:4]
            assert rf.sum(torch.from_numpy(x), 1).numpy().tobytes() == expected
        assert not (torch.from_numpy(x) * 2).numpy().view(np.int32).any()  # all still flush
    """
    finish(start(code, OMP_NUM_THREADS=2))


def test_many_calls_from_eight_threads_on_a_cold_cache(tmp_path):
    code = """
        import resource
        from concurrent.futures import ThreadPoolExecutor
        x = np.random.default_rng(0).random((512, 256), np.float32)
        def bad_id():
            try:
                return rf.get_rows(x, [512])
            except IndexError:
                return x[0]
        calls = [
            lambda: rf.sum(x, 0), lambda: rf.rms_norm(x[:3]), lambda: rf.cumulative_sum(x.ravel())[-9:],
            lambda: rf.get_rows(x, [1, 2], post=lambda y: y * 2), bad_id,
        ]
        def work(rounds):
            return {tuple(call().tobytes() for call in calls) for _ in range(rounds)}
        with ThreadPoolExecutor(8) as pool:
            seen = set().union(*pool.map(work, [100] * 8))
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            seen = seen.union(*pool.map(work, [2500] * 8))
        assert len(seen) == 1
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before * 1.05
    """
    finish(start(code, NUMBA_CACHE_DIR=tmp_path, OMP_NUM_THREADS=3))


def test_interrupt_leaves_the_library_usable():
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        x = np.broadcast_to(np.ones(1024, np.float32), (1 << 20, 1024))
        rf.sum(x)
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            while True:
                rf.sum(x)
        except KeyboardInterrupt:
            {SUM}
    """
    finish(start(code))


def test_vector_tails_stay_inside_their_arrays():
    finish(start(Path(__file__).with_name("guarded_pages.py").read_text()))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_without_avx512():
    code = Path(__file__).with_name("guarded_pages.py").read_text()
    finish(start(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c"))


def test_without_float16_or_fma_instructions():
    code = Path(__file__).with_name("narrow_floats.py").read_text()
    assert finish(start(code, NUMBA_CPU_NAME="generic")) == finish(start(code))


@pytest.mark.parametrize("target", ["cuda 80 32", "cuda 90 32", "hip gfx942 64"])
def test_gpu_kernels_compile(target):
    pytest.importorskip("triton")
    folder = str(Path(__file__).parent)
    finish(
        start(
            f"sys.path.append({folder!r}); import cross_compile; cross_compile.main(*{target.split()})"
        )
    )
