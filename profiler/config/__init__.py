"""Frozen config dataclasses, and how they are loaded and checked."""
