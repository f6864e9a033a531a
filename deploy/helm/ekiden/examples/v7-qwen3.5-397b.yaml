# Each worker has a TPU v7 host of 4 chips, which are 8 devices (tpu7x-standard-4t, 2x2x1).
config:
  model: Qwen/Qwen3.5-397B-A17B-FP8
  hardware: tpu-v7
  kv_transfer: dcn
  prefill: {workers: 1, tensor_parallel: 8}
  decode: {workers: 2, data_parallel: 8}
  slo: {ttft_ms: 2000, tpot_ms: 50}
