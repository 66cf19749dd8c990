"""Read, repair and write Chrome traces, as torch.profiler writes them.

A file passes through these modules in order. `source` unpacks it into blocks of text, and `stream` cuts those into
batches of events, with the help of `repair` where the JSON is wrong. `events` decodes each batch, and `reader` adds it
to the table. `halves` does all of that on two cores.
"""
