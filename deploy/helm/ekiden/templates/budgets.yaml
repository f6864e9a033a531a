{{- /*
A budget for KubeRay's pods can only be a fixed number that must stay, so a pool may lose all but
its `min_workers` less one slice. The head may not be evicted unless the workers can outlive it.
*/}}
{{- $cluster := include "ekiden.cluster" . }}
{{- $budgets := dict "router" (dict "maxUnavailable" 1 "labels" (include "ekiden.component" (list . "router") | fromYaml)) }}
{{- if not .Values.head.faultTolerance }}
  {{- $_ := set $budgets "head" (dict "minAvailable" 1 "labels" (dict "ray.io/cluster" $cluster "ray.io/node-type" "head")) }}
{{- end }}
{{- range $name, $group := (include "ekiden.topology" . | fromJson).groups }}
  {{- $stay := mul (max 0 (sub $group.fewest 1)) $group.hosts }}
  {{- $_ := set $budgets $name (dict "minAvailable" $stay "labels" (dict "ray.io/cluster" $cluster "ray.io/group" $name)) }}
{{- end }}
{{- range $name, $budget := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "ekiden.labels" $ | nindent 4 }}
spec:
  {{ omit $budget "labels" | toYaml }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $budget.labels | nindent 6 }}
{{- end }}
