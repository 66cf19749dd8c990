"""Leaves a broken msgspec.py in its working folder, then takes a capture."""

from pathlib import Path

from common import loop, make

print("script ran")
Path("msgspec.py").write_text("raise SystemExit('shadowed')")
with make(analyse_flag=True) as prof:
    loop(prof, 6)
