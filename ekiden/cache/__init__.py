"""Which page holds what, in device memory and in the host tier. No tensors here."""
