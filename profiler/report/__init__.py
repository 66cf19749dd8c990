"""Renderers of a summary."""
