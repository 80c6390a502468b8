"""Ahead-of-time builds: from a manifest to a library of its own, or to a bundle of kernels."""
