"""Every config key, with its type, default and description. docs/config.md is generated from these classes.

Each class is a section of that page. The first line of its docstring is the heading, and the string
below a key is the key's description.
"""
