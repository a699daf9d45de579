"""The PyTorch back end: any device, any dtype, memory in proportion to the data."""
