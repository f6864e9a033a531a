# Two TPU v6e hosts of 8 chips (ct6e-standard-8t, 2x4). On each, a prefill worker hands KV to a
# decode worker over ICI. Change both counts together: their ratio decides the slice's shape.
config:
  model: Qwen/Qwen3-32B
  hardware: tpu-v6e
  kv_transfer: ici
  prefill: {workers: 2, tensor_parallel: 4}
  decode: {workers: 2, tensor_parallel: 4}
  slo: {ttft_ms: 2000, tpot_ms: 50}
