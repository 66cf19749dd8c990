#!/usr/bin/env bash
# Builds the wheel, installs it in a new environment outside the checkout, and uses it there.
# constraints.txt and the development extras hold some dependencies back, so neither is used.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
unset PYTHONPATH
cd "$place"

mkdir source
cp -r "$checkout"/{profiler,pyproject.toml,README.md} source
cp -r "$checkout"/{configs,tests,README.md} .
"$PYTHON" -m venv env
env/bin/pip wheel -q --no-deps --wheel-dir wheel ./source
rm -r source
env/bin/pip install -q --no-compile "torch==$TORCH" wheel/*.whl pytest hypothesis
env/bin/pip check

env/bin/profiler demo
env/bin/pytest -q -p no:cacheprovider -o pythonpath=tests tests/config tests/test_readme.py
