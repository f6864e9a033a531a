apiVersion: v2
name: ekiden
description: An LLM serving cluster with separate prefill and decode pools, on KubeRay
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
annotations:
  # Those of deploy/Dockerfile. Ray refuses a node that has others, so a change makes a new RayCluster.
  ray: 2.61.0
  python: 3.12.12
