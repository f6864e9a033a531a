# Qwen3.5-397B on 32 TPU v7 chips: each worker has a host of 8 devices. Lowered for TPU, not run on one.
# To serve it, add your cluster's `ray_address`. `ekiden simulate`, `ekiden plan` and `runner: timed` need no chips.
model: Qwen/Qwen3.5-397B-A17B-FP8
hardware: tpu-v7
quantization: fp8  # matters only if `--model` names the bfloat16 checkpoint
kv_dtype: fp8  # twice the cached tokens, for a little accuracy
kv_transfer: dcn
# With `data_parallel: 8` instead, a worker keeps one copy of its KV and not four. `ekiden plan` compares them.
prefill: {workers: 2, tensor_parallel: 8}
decode: {workers: 6, tensor_parallel: 8}
slo: {ttft_ms: 2000, tpot_ms: 20}
