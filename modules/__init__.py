"""Layers and models on JaggedTensor."""
