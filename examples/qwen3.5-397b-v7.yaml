# Qwen3.5-397B on 32 TPU v7 chips, for `ekiden simulate`, `ekiden plan` and load tests.
# The real runner does not support this architecture yet, so `ekiden serve` runs timed workers.
model: Qwen/Qwen3.5-397B-A17B  # only its config.json and tokenizer are fetched
runner: timed
hardware: tpu-v7
quantization: fp8
kv_dtype: fp8
kv_transfer: dcn
prefill: {workers: 2, tensor_parallel: 8}
decode: {workers: 6, tensor_parallel: 8}
slo: {ttft_ms: 2000, tpot_ms: 20}
