# The images are REPOSITORY:TAG-cpu and, for TPU workers, REPOSITORY:TAG-tpu. See deploy/Dockerfile.
image:
  repository: ekiden
  tag: 0.1.0
  pullSecrets: []

# Ekiden's own config (docs/configuration.md), less its addresses and paths, which the chart sets.
# The pods follow from `hardware`, `tensor_parallel`, `data_parallel` and `kv_transfer`. `api_keys` and `admin_key`
# go into a Secret, and are generated if they are left out.
config:
  hardware: cpu

# Permits an upgrade that must stop every worker at once, such as a change of model.
allowOutage: false

# A Secret of your own, with `secrets.yaml`, `ray-token` and `admin-key`, in place of the chart's.
existingSecret: ""
# A Secret with `tls.crt`, `tls.key` and `ca.crt`, which turns on TLS for internal gRPC.
tlsSecret: ""

# Each is a volume's source, such as `persistentVolumeClaim: {claimName: models}`. By default, an emptyDir.
volumes:
  weights: {}  # at /weights: the hub's cache, or folders for `config.model` to name
  compileCache: {}

# For the containers that read the model: HF_TOKEN, say.
env: []

workers:
  idleSeconds: 60  # how long a pod without a worker is kept
  resources:  # the chart adds the chips
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []

routers:
  replicas: 2
  resources:
    requests: {cpu: "1", memory: 1Gi}
  service:
    type: ClusterIP
    port: 8000
    annotations: {}

controller:
  resources:
    requests: {cpu: 500m, memory: 1Gi}

head:
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # KubeRay's `gcsFaultToleranceOptions`, with which workers outlive the head.
  faultTolerance: {}

networkPolicy:
  enabled: true
  clients: []  # the peers that may reach the routers, Prometheus among them; by default, all

# Scrape the routers with Google's managed Prometheus or the Prometheus operator, whichever the cluster has.
monitoring: true
