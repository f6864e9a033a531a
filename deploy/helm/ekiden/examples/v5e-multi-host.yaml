# Each worker has a TPU v5e slice of 4 hosts (ct5lp-hightpu-4t, 4x4).
config:
  model: Qwen/Qwen3-32B
  hardware: tpu-v5e
  prefill: {workers: 1, tensor_parallel: 16}
  decode: {workers: 2, tensor_parallel: 16}
  slo: {ttft_ms: 2000, tpot_ms: 50}
