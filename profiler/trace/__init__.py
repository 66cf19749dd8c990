"""Recordings as one table of events, whatever their format, and what each event is."""
