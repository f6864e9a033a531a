{{- $service := .Values.routers.service }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "ekiden.component" (list . "router") | nindent 4 }}
  ports: [{name: http, port: {{ int $service.port }}, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ekiden.cluster" . }}-workers
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a pod that drains must stay in the routers' sight
  selector:
    ray.io/cluster: {{ include "ekiden.cluster" . }}
    ray.io/node-type: worker
