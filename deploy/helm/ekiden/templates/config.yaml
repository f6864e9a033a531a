{{- $config := include "ekiden.config" . }}
{{- /* Draining and the rollout read only what they need, so that a broken edit, or a key of a later version, cannot stop them. */}}
{{- $access := pick (fromYaml $config) "port" "worker_port" "secrets_file" "tls" "drain_timeout_s" | toYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
data: {{- dict "ekiden.yaml" (print $config "\n") "access.yaml" (print $access "\n") | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
