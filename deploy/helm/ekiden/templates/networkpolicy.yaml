{{- if .Values.networkPolicy.enabled }}
# Ray, JAX's runtime and libtpu choose ports of their own, so the release's pods may reach each other on any.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-internal
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ekiden.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {{- include "ekiden.labels" . | nindent 10 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-clients
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ekiden.component" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: 8000}]
    {{- with .Values.networkPolicy.clients }}
    from: {{ toJson . }}
    {{- end }}
{{- end }}
