apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # the workers run on without it, and the next one adopts them
  selector:
    matchLabels: {{- include "ekiden.component" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ekiden.component" (list . "controller") | nindent 8 }}
      annotations:
        ekiden/fixed-keys: {{ include "ekiden.fixedKeys" . | quote }}
        {{- include "ekiden.modelAnnotations" . | nindent 8 }}
    spec:
      {{- include "ekiden.modelPod" . | nindent 6 }}
      containers:
      - name: controller
        image: {{ include "ekiden.image" (list . "cpu") }}
        # A Ray driver needs a node of its own.
        command: [sh, -c, '"$@" && exec ekiden serve --config /etc/ekiden/ekiden.yaml', sh]
        args:
        {{- include "ekiden.rayStart" . | nindent 8 }}
        - --address={{ include "ekiden.rayAddress" . }}
        resources: {{ toJson .Values.controller.resources }}
        {{- include "ekiden.modelContainer" . | nindent 8 }}
        {{- include "ekiden.rayEnv" . | nindent 8 }}
