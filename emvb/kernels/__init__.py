"""Compiled inner loops on plain arrays. Nothing here knows about models or methods.

Rows run along the last axis of every array, padded to a multiple of `simd.LANES`.
"""
