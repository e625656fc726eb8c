"""Folding batch norm into the layer before it.

`finder` finds each `fold` in the program, `weights` works out the new kernels and biases, and the
`Folded` function runs the program without the norms.
"""
