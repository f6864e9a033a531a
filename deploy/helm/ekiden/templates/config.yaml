apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
data: {{- dict "ekiden.yaml" (print (include "ekiden.config" .) "\n") | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
