# Qwen3.5-397B on 8 to 128 TPU v7 chips, as the load asks. For `ekiden simulate` and load tests.
model: Qwen/Qwen3.5-397B-A17B  # only its config.json and tokenizer are fetched
runner: timed
hardware: tpu-v7
quantization: fp8
kv_dtype: fp8
kv_transfer: dcn
prefill: {workers: 1, min_workers: 1, max_workers: 8, tensor_parallel: 8}
decode: {workers: 3, min_workers: 1, max_workers: 24, tensor_parallel: 8}
autoscale: {start_up_s: 120}
slo: {ttft_ms: 2000, tpot_ms: 20}
