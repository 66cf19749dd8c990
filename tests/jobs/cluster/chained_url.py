"""Captures to a chained fsspec URL."""

from common import loop, make, show

with make(save_path="simplecache::s3://bucket/chained", analyse_flag=True, top={"strict": True}) as prof:
    loop(prof, 6)
show(prof)
