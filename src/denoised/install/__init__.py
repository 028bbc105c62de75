"""Installs the llama-cpp-python that suits this machine, and then the other dependencies.

It runs before any dependency is there, so it uses only the standard library.
"""
