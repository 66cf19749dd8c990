"""The recorders. Every private torch call lives in this package."""
