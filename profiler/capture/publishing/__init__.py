"""From a finished recording to a trace in save_path, and the record of what became of each capture."""
