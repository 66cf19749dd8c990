"""Leaves a broken msgspec.py in its working folder, then takes a capture."""

from pathlib import Path

from common import loop, make, wait_until_settled

print("script ran")
Path("msgspec.py").write_text("raise SystemExit('shadowed')")
with make(analyse_flag=True) as prof:
    loop(prof, 6), wait_until_settled(prof)
