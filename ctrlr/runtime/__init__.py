"""What kernels stand on: compiling, caching, SIMD, threads, memory and files."""
