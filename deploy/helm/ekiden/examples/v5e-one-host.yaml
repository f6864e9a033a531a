# Each worker has a TPU v5e host of 4 chips (ct5lp-hightpu-4t, 2x2).
config:
  model: Qwen/Qwen3-8B
  hardware: tpu-v5e
  prefill: {workers: 1, tensor_parallel: 4}
  decode: {workers: 2, tensor_parallel: 4}
  slo: {ttft_ms: 2000, tpot_ms: 50}
