"""Choosing and installing packages for this machine.

The README's scripts import this before anything is installed, so it uses the standard library alone.
"""
