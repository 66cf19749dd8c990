"""The config: its frozen dataclasses, and how they are loaded and checked.

`schema.py` lists the keys. `documents.py` reads a file into plain data, `loading.py` finds our keys in that data, and
`values.py` converts each value to the type of its field.
"""
