# On TPU v6e, prefill has a host of 8 chips (ct6e-standard-8t, 2x4), and each decode worker
# a slice of 4 hosts (ct6e-standard-4t, 4x4).
config:
  model: Qwen/Qwen2.5-72B-Instruct
  hardware: tpu-v6e
  prefill: {workers: 1, tensor_parallel: 8}
  decode: {workers: 2, tensor_parallel: 16}
  slo: {ttft_ms: 2000, tpot_ms: 50}
