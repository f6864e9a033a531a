{{- $labels := include "ekiden.component" (list . "router") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.routers.replicas }}
  progressDeadlineSeconds: 3600  # the first is ready only once a worker has its chips and weights, and has compiled
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        ekiden/fixed-keys: {{ include "ekiden.fixedKeys" . | quote }}
        {{- include "ekiden.modelAnnotations" . | nindent 8 }}
    spec:
      {{- include "ekiden.modelPod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ addf (dig "shutdown_grace_s" 120 .Values.config) 20 | int }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- $labels | nindent 12 }}
      containers:
      - name: router
        image: {{ include "ekiden.image" (list . "cpu") }}
        command: [ekiden, router, --config, /etc/ekiden/ekiden.yaml]
        ports: [{name: http, containerPort: 8000}]
        resources: {{ toJson .Values.routers.resources }}
        lifecycle:
          preStop: {sleep: {seconds: 10}}  # until the Service has stopped sending requests here
        startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 2, failureThreshold: 150}
        readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
        livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5, failureThreshold: 6}
        {{- include "ekiden.modelContainer" . | nindent 8 }}
