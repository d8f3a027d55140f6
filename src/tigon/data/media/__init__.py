"""Decoding, resizing and patching of images and video."""
