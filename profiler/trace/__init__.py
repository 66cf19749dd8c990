"""Read a recording, whatever its format, into one table of events, and say what each event is.

`formats` has the readers, `table` the table that they fill, and `classify` what is known of the events' names.
"""
