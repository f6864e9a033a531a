# Each worker has a TPU v7 slice of 2 hosts, which are 16 devices (tpu7x-standard-4t, 2x2x2).
# Their node pools need a workload policy named ekiden-2x2x2.
config:
  model: Qwen/Qwen2.5-72B-Instruct
  hardware: tpu-v7
  prefill: {workers: 1, tensor_parallel: 16}
  decode: {workers: 2, tensor_parallel: 16}
  slo: {ttft_ms: 2000, tpot_ms: 50}
