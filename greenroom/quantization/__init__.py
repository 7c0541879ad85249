"""The quantizer and its damage measure. Needs torch, transformers, numpy and safetensors, no more."""
