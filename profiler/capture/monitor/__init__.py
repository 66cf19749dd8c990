"""The always-on monitor."""
