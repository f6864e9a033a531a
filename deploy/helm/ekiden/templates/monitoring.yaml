{{- $key := dict "name" (include "ekiden.secret" .) "key" "admin-key" | toJson }}
{{- if and .Values.monitoring (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ekiden.component" (list . "router") | nindent 6 }}
  podMetricsEndpoints:
  - {port: http, interval: 15s, authorization: {credentials: {{ $key }}}}
{{- end }}
{{- if and .Values.monitoring (.Capabilities.APIVersions.Has "monitoring.googleapis.com/v1/PodMonitoring") }}
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ekiden.component" (list . "router") | nindent 6 }}
  endpoints:
  - {port: http, interval: 15s, authorization: {credentials: {secret: {{ $key }}}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-scrape
  labels: {{- include "ekiden.labels" . | nindent 4 }}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "ekiden.secret" . | quote }}], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-scrape
  labels: {{- include "ekiden.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-scrape}
subjects: [{kind: ServiceAccount, name: collector, namespace: gmp-system}]
{{- end }}
