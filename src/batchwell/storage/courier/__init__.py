"""The courier: a small process that makes all requests for the process that started it.

The client library hangs in a process that was forked after its first use, and the user's own code may have
used it. So it runs only here, in a new interpreter. Nothing in this package may import torch or NumPy.
"""
