"""The Triton back end. Its modules are imported on first use."""
