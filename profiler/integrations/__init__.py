"""Callbacks for trainers, and the launcher for unchanged scripts."""
