"""The tensor envelope of the Open Inference Protocol, in JSON and with binary tensors."""
