"""Conversions between number formats, as device functions.

A GPU converts integers to floats at an eighth of the rate of its other arithmetic, so these move
bits instead. They also serve sm_80, where Triton has no FP8 type.
"""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
# Their places in a float32.
_SIGN_AND_E2M1 = tl.constexpr(0x81C00000 - 2**32)
_SIGN_AND_E4M3 = tl.constexpr(0x87F00000 - 2**32)


@triton.jit
def biased(codes, shift):
    """`2**(23 - shift) + (codes >> shift)` in float32, whose bit `shift` is then worth 1."""
    return (codes | ((150 - shift) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def from_e2m1(codes):
    """From the lowest four bits. In a float32's places, they are too small by a power of two."""
    return ((codes << 28 >> 6) & _SIGN_AND_E2M1).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def from_e4m3(codes, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """From bytes. A NaN may become 480."""
    if HAS_FP8 and tl.float16 == DTYPE:  # the only type that the hardware converts to quickly
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _SIGN_AND_E4M3
        values = (bits.to(tl.float32, bitcast=True) * 2.0**120).to(DTYPE)
    return values


@triton.jit
def to_e4m3(x):
    """From float32 to bytes. It rounds to nearest even, and saturates."""
    magnitude = tl.minimum(tl.abs(x), E4M3_MAX)
    # Adding 2**20 times its power of two leaves the sum room for only three bits of its mantissa.
    power = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    rounder = (power + (20 << 23)).to(tl.float32, bitcast=True)
    rounded = ((magnitude + rounder - rounder) * 2.0**-8).to(tl.float16)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
    return ((rounded.to(tl.int16, bitcast=True).to(tl.int32) >> 7) | sign).to(tl.uint8)
