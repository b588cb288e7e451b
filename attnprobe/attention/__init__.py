"""Measures and steers the attention on spans of a prompt, without building the n × n matrix.

This package needs only torch, numpy and transformers. A "row" is one query position of the attention matrix,
and a span's "mass" is the sum of a row's attention weights over the span's tokens.
"""
