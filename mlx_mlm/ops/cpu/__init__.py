"""The Linux CPU path: fast matrix products and native kernels."""
