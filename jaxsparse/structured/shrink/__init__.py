"""Removing dead channels from a program and its parameters.

`shrink` follows masks through the program (`liveness`) and decides what stays of each leaf
(`plan`). The `Shrunk` function that it returns checks each new call against that (`calls`), and
runs it on the channels that remain (`program`).
"""
