"""The few things that differ between compiled Triton and its interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

if INTERPRETED:
    # The interpreter patches the whole language anew at each call of a jitted function, tl.sum
    # included, which costs as much as thirty operations. Inside a kernel it is patched already.
    def device(function):
        return function

    def constant(value):
        return value  # here a tl.constexpr to the left of a tensor would swallow it

    def add_up(x, axis):
        return tl.reduce(x, axis, tl.standard._sum_combine)

    def greatest(x, axis):
        return tl.reduce(x, axis, tl.standard._elementwise_max)

    def least(x, axis):
        return tl.reduce(x, axis, tl.standard._elementwise_min)

    def any_bits(x):
        return tl.reduce(x, 0, tl.standard._or_combine)

    def span(*bounds, **hints):
        """tl.range. Triton 3.6 cannot make an index of a run-time bound under numpy 2.4."""
        return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

else:
    device, constant, span = triton.jit, tl.constexpr, tl.range
    add_up, greatest, least = tl.sum, tl.max, tl.min

    @device
    def any_bits(x):
        return tl.reduce_or(x, 0)


@device
def rough_log2(x):
    """One instruction, within 2^-22. tl.log2 is a polynomial of about twenty."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )


@device
def rough_inverse(x):
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )


@device
def saturated(x):
    """To fp16, in half an instruction. What is too large becomes 65504, and NaN stays."""
    if INTERPRETED:
        return tl.where(tl.abs(x) > 65504, tl.where(x > 0, 65504.0, -65504.0), x).to(tl.float16)
    else:
        return tl.inline_asm_elementwise(
            "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.float16, True, 2
        )


@device
def to_bf16(x):
    """To nearest. The interpreter's own cast would truncate."""
    if INTERPRETED:
        x = x.to(tl.float32)
        up = (x.to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, up, x)
    return x.to(tl.bfloat16)


@device
def widened(x):
    """From bf16 to fp32, in one instruction an entry. Triton's own cast takes one and a half."""
    if INTERPRETED:
        return x.to(tl.float32)
    else:
        return tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], tl.float32, True, 2
        )


@device
def paired(low, high):
    """Two numbers of 32 bits in one of 64, which takes half as many loads or reductions."""
    low, high = low.to(tl.uint32, bitcast=True), high.to(tl.uint32, bitcast=True)
    return (low.to(tl.uint64) | (high.to(tl.uint64) << 32)).to(tl.int64)


@device
def unpaired(pair, dtype: tl.constexpr):
    low, high = pair.to(tl.int32), (pair >> 32).to(tl.int32)
    return low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)


@device
def copied(x, PURE: tl.constexpr = True):
    """A copy of fp32 that ptxas removes. Unless it is PURE, Triton does not compute it twice."""
    if INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, PURE, 1)


@device
def prefetch(pointers):
    """Starts to bring these lines of memory into the caches. Assembly must have a result."""
    if not INTERPRETED:
        code: tl.constexpr = "prefetch.global.L1 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, False, 1)


@triton.constexpr_function
def _scaling_code(entries):
    """The PTX of `scaled`. Its operands are a thread's results, its x and its powers."""
    powers = [f"${2 * entries + j}" for j in range(entries)]
    lines = ["{ .reg .pred same; .reg .b32 any; .reg .f32 factor; mov.b32 any, 0;"]
    lines += [f"or.b32 any, any, {power};" for power in powers]
    lines += ["setp.eq.b32 same, any, 0; @same bra DONE;"]
    for j, power in enumerate(powers):
        lines += [f"ex2.approx.ftz.f32 factor, {power}; mul.f32 ${j}, ${j}, factor;"]
    return "\n".join([*lines, "DONE: }"])


@triton.constexpr_function
def _scaling_operands(entries):
    """Each result takes the register of its x."""
    return ",".join(["=f"] * entries + [str(j) for j in range(entries)] + ["r"] * entries)


@device
def scaled(x, power):
    """x 2^power, for a power that is seldom other than 0. Then a thread jumps over the work.

    A branch in Triton is taken by a whole program, whose threads would have to meet and vote.
    """
    if INTERPRETED:
        return x * tl.exp2(power)
    else:
        OWN: tl.constexpr = x.numel // (32 * tl.extra.cuda.num_warps())
        return tl.inline_asm_elementwise(
            _scaling_code(OWN), _scaling_operands(OWN), [x, power], tl.float32, True, OWN
        )


@device
def store_rounded(pointer, x, mask):
    """Store in the pointer's dtype, to nearest."""
    if pointer.dtype.element_ty == tl.bfloat16:
        x = to_bf16(x)
    tl.store(pointer, x.to(pointer.dtype.element_ty), mask)


@device
def add_product(total, a, b, C: tl.constexpr):
    """total + a b. The interpreter would multiply the bits of bf16 operands as integers."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=C.precision, out_dtype=C.wide)
