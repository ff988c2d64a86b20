"""A compiler launcher for CMake that reuses objects. Arguments: CACHE_FOLDER COMPILER ...

Each build still preprocesses its own sources, so one that lacks a file fails. The key is the
preprocessed text alone, so builds that share a folder must have the same flags.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

cache, *command = sys.argv[1:]
output = Path(command[command.index("-o") + 1])
subprocess.check_call([*command, "-E", "-P"])
cached = Path(cache, hashlib.sha256(output.read_bytes()).hexdigest())
if cached.exists():
    shutil.copy(cached, output)
else:
    subprocess.check_call(command)
    shutil.copy(output, cached)
