"""Compiles an AVX-512 variant for a processor that has only AVX2."""

import re
import shutil

from tests.kernels.cpu.emulation.remote import HERE, SOURCES

_ASSEMBLY = re.compile(r'asm volatile\("(v\w+) [^"]*"([^;]*)\);')
# A real processor would crash on some vectors that are not aligned to their 64 bytes.
_ALIGNMENT = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"


def _as_call(assembly):
    operands = re.findall(r"\((\w+)\)", assembly[2])
    return f"{assembly[1]}({', '.join(operands)});"


def compiler_arguments(folder, variant):
    for header in shutil.copytree(SOURCES, folder / variant).glob("*.h"):
        header.write_text(_ASSEMBLY.sub(_as_call, header.read_text()))
    flags = "-mavx2", "-mfma", "-mf16c", "-w", "-Wno-psabi", "-include", HERE / "avx512.h"
    names = f"-DVARIANT={variant}", f"-DVARIANT_{variant}"
    return [folder / variant / "variant.cpp", *names, *flags, *_ALIGNMENT]
