"""Encoders as ONNX files.

`files` writes and checks what `encoder_graph` builds from the parts in `graph` and `tokens`. Those
three need the extra `onnx`, so they are imported only when a model is exported.
"""
