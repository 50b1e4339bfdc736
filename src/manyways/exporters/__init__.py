"""Export of a family to ONNX, C and C#, from one graph that is translated from the jaxpr of the policy."""
