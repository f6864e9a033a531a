{{- $config := .Values.config }}
{{- if not .Values.existingSecret }}
{{- /* What was generated is kept apart from what is in force, so a key that was taken out of the values stays out. */}}
{{- $generated := dig "data" "generated" "" (lookup "v1" "Secret" .Release.Namespace .Release.Name) | b64dec | default "{}" | fromJson }}
{{- range list "api" "admin" "cluster" "ray" }}{{ $_ := merge $generated (dict . (randAlphaNum 40)) }}{{ end }}
{{- $keys := $config.api_keys | default (dict "default" $generated.api) }}
{{- $admin := $config.admin_key | default $generated.admin }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
data:
  secrets.yaml: {{ dict "api_keys" $keys "admin_key" $admin "cluster_secret" $generated.cluster | toYaml | b64enc | quote }}
  ray-token: {{ b64enc $generated.ray | quote }}
  admin-key: {{ b64enc $admin | quote }}
  {{- if not $config.api_keys }}
  api-key: {{ b64enc $generated.api | quote }}
  {{- end }}
  generated: {{ toJson $generated | b64enc | quote }}
{{- else if or $config.api_keys $config.admin_key }}
  {{- fail "With existingSecret, api_keys and admin_key belong in its secrets.yaml, and not in config." }}
{{- end }}
