# Each worker has a TPU v6e host of 4 chips (ct6e-standard-4t, 2x2), and the pools follow the load.
config:
  model: Qwen/Qwen3-32B
  hardware: tpu-v6e
  prefill: {workers: 1, min_workers: 1, max_workers: 2, tensor_parallel: 4}
  decode: {workers: 2, min_workers: 2, max_workers: 6, tensor_parallel: 4}
  slo: {ttft_ms: 2000, tpot_ms: 50}
