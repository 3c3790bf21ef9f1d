"""Runs vLLM's CUDA engine on a simulated GPU, and reports its memory. It imports nothing of ours.

A tensor on the simulated GPU is a CPU tensor whose pages are never touched. Small operations run,
large ones only get their shapes, and kernels are skipped. A copy of the rules of PyTorch's caching
allocator keeps the counts that vLLM reads. Each patch says what it replaces, and why.
"""
