"""NVIDIA's driver, emulated on the host. It runs the very LLVM code that would become PTX, one
thread after another, and holds the launch to the driver's rules."""

import contextlib
import ctypes
import enum
import re
import sys
from types import SimpleNamespace

import torch

from kolmoverify.fusion import cuda, gpu, machines
from kolmoverify.fusion.cpu import compile_for_host

STREAM = 7


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_CONTEXT = 201


def for_the_host(source):
    """A function (pointers to the parameters, blocks, threads per block) around the kernel."""
    words = re.search(r"ptx_kernel void @run\((.*?)\)", source)[1].count("i64")
    source = re.sub(r"declare i32 @llvm.nvvm.*", "", source).replace(" addrspace(1)", "")
    source = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"add i32 %\1, 0", source)
    source = source.replace("ptx_kernel void @run(", "void @kernel(i32 %ctaid, i32 %tid, ")
    reads = "\n".join(
        f"%a{n} = getelementptr ptr, ptr %parameters, i64 {n}\n"
        f"%p{n} = load ptr, ptr %a{n}\n%w{n} = load i64, ptr %p{n}"
        for n in range(words)
    )
    passed = ", ".join(f"i64 %w{n}" for n in range(words))
    return f"""{source}
        define void @run(ptr %parameters, i32 %blocks, i32 %threads) {{
        entry:
          {reads}
          %all = mul i32 %blocks, %threads
          br label %each
        each:
          %i = phi i32 [0, %entry], [%next, %each]
          %block = udiv i32 %i, %threads
          %thread = urem i32 %i, %threads
          call void @kernel(i32 %block, i32 %thread, {passed})
          %next = add i32 %i, 1
          %more = icmp slt i32 %next, %all
          br i1 %more, label %each, label %done
        done:
          ret void
        }}"""


class Driver:
    CUresult = CUresult

    def __init__(self):
        self.contexts, self.sources, self.launches = [], [], 0

    def _in_context(self, *results):
        return CUresult.CUDA_SUCCESS if self.contexts else CUresult(201), *results

    def cuInit(self, flags):
        return (CUresult.CUDA_SUCCESS,)

    def cuDeviceGet(self, ordinal):
        return CUresult.CUDA_SUCCESS, ("device", ordinal)

    def cuDevicePrimaryCtxRetain(self, dev):
        return CUresult.CUDA_SUCCESS, ("context", dev)

    def cuCtxPushCurrent(self, ctx):
        self.contexts.append(ctx)
        return (CUresult.CUDA_SUCCESS,)

    def cuCtxPopCurrent(self):
        return self._in_context(self.contexts[-1])[0], self.contexts.pop()

    def cuModuleLoadData(self, image):
        self.sources.append(ctypes.string_at(image).decode())
        return self._in_context(compile_for_host(for_the_host(self.sources[-1])))

    def cuModuleGetFunction(self, hmod, name):
        assert name == b"run"
        return self._in_context(hmod)

    def cuLaunchKernel(self, f, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert (gy, gz, by, bz, shared, stream, extra) == (1, 1, 1, 1, 0, STREAM, 0)
        assert gx > 0 and 0 < bx <= 1024
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)(f.address)
        run(parameters, gx, bx)
        self.launches += 1
        return self._in_context()


@contextlib.contextmanager
def emulated_gpu(monkeypatch):
    """Inside, every kernel of a job on the CPU takes the GPU's form and the GPU's launch."""
    driver = Driver()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cuda", SimpleNamespace())
        patch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
        patch.setitem(machines.BACK_ENDS, "cpu", cuda.CudaKernel)
        patch.setattr(gpu, "ptx", lambda source, capability: source)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_capability", lambda card: (9, 0))
        patch.setattr(
            torch.cuda, "current_stream", lambda card: SimpleNamespace(cuda_stream=STREAM)
        )
        try:
            yield driver
        finally:
            cuda._function.cache_clear()
            cuda._primary_context.cache_clear()
    assert not driver.contexts
