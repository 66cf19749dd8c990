"""The process that turns a raw export into a published trace and its analysis."""
