"""The FBGEMM back end. Its modules are imported only after `fbgemm_gpu` has loaded."""
