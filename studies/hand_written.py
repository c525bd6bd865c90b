"""Euler's scheme as a hand-written CUDA kernel, compiled by NVRTC: the limit for ours."""

import torch
from loops import Run
from workloads import WORKLOADS, Workload

from kolmoverify.fusion.cuda import CardFunction

# One step of (x, v), from the increments a and b. A workload with one coordinate takes one step
# with each.
STEPS_IN_C = {
    WORKLOADS[0].name: "x += x * (0.05 * h + 0.2 * a); x += x * (0.05 * h + 0.2 * b);",
    WORKLOADS[1].name: """
        double s, c;
        sincos(x, &s, &c); x += s * h + (1 + 0.5 * c) * a;
        sincos(x, &s, &c); x += s * h + (1 + 0.5 * c) * b;""",
    WORKLOADS[2].name: """
        double positive = fmax(v, 0.0), root = sqrt(positive);
        x += x * (0.05 * h + root * a);
        v += 2 * (0.04 - positive) * h + 0.3 * root * (-0.7 * a + 0.714142842854285 * b);""",
}
SOURCE = """
__device__ __forceinline__ uint4 philox(uint4 c) {
    unsigned k0 = 0, k1 = 0;
    #pragma unroll
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u)
        c = make_uint4(__umulhi(c.z, 0xCD9E8D57u) ^ c.y ^ k0, c.z * 0xCD9E8D57u,
                       __umulhi(c.x, 0xD2511F53u) ^ c.w ^ k1, c.x * 0xD2511F53u);
    return c;
}

__device__ __forceinline__ void advance(double &x, double &v, unsigned first, unsigned second) {
    const double h = STEP_SIZE;
    float radius = sqrtf(-2 * __logf((first + 0.5f) * 0x1p-32f)), sine, cosine;
    __sincosf((int)second * (3.14159265f * 0x1p-31f), &sine, &cosine);
    double a = radius * cosine * sqrt(h), b = radius * sine * sqrt(h);
    STEP
}

extern "C" __global__ void run(double *out, long long paths, long long groups) {
    unsigned path = blockIdx.x * blockDim.x + threadIdx.x;
    if (path >= paths) return;
    double x = FIRST_X, v = FIRST_V;
    for (unsigned group = 0; group < groups; group++) {
        uint4 words = philox(make_uint4(group, path, 0, 0));
        advance(x, v, words.x, words.y);
        advance(x, v, words.z, words.w);
    }
    out[path] = x;
}
"""


def cubin(job: Workload, steps: int, capability: int) -> bytes:
    from cuda.bindings import nvrtc

    blanks = {"STEP_SIZE": job.T / steps, "FIRST_X": job.x0[0], "FIRST_V": job.x0[-1]}
    source = SOURCE
    for name, value in (blanks | {"STEP": STEPS_IN_C[job.name]}).items():
        source = source.replace(name, str(value))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"euler.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{capability}".encode()])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, image)
    return bytes(image)


def cuda_kernel(job: Workload, paths: int, steps: int, device: str) -> Run:
    """Called like the functions of `peers.py`."""
    out = torch.empty(paths, dtype=torch.float64, device=device)
    major, minor = torch.cuda.get_device_capability(device)
    function = CardFunction(cubin(job, steps, 10 * major + minor), out.device.index)

    def run() -> float:
        function.launch(paths, [out.data_ptr(), paths, steps * job.dim // 4])
        return float(out.mean())

    return run
