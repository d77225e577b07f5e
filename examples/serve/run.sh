#!/usr/bin/env bash
# Exports a model into the directory $1, builds the C++ server there, and runs both on the text $2.
set -euo pipefail
here=$(dirname "$0") out=$1 text=$2 python=${PYTHON:-python}

library=$("$python" -m blocksparse build --output "$out/ops")
BLOCKSPARSE_CACHE_DIR="$out/ops" "$python" "$here/export.py" "$out/model" "$text"
cp "$library" "$out/blocksparse_ops.so" # the one file that a server needs from blocksparse

tensorflow=$("$python" -c "import importlib.util as u; print(u.find_spec('tensorflow').submodule_search_locations[0])")
"${CXX:-c++}" -std=c++17 -O1 "$here/serve.cc" -o "$out/serve" -isystem "$tensorflow/include" \
  -L"$tensorflow" -l:libtensorflow_cc.so.2 -l:libtensorflow_framework.so.2 -Wl,-rpath,"$tensorflow"
"$out/serve" "$out/blocksparse_ops.so" "$out/model" "$text"
