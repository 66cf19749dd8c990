"""Analysis of one rank's trace. Start reading at `summarise.py`, which calls every other module here."""
