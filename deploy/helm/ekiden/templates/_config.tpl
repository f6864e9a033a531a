{{/*
The RayCluster's name. It changes with whatever old and new workers cannot differ in, so that
such a change replaces the cluster, and no router meets the workers of another model.
*/}}
{{- define "ekiden.cluster" -}}
{{- $model := pick .Values.config "model" "tokenizer" "hardware" "runner" "dtype" "quantization" "kv_dtype" "state_dtype" "speculation" "page_size" "kv_transfer" }}
{{- $groups := (include "ekiden.topology" . | fromJson).groups | keys | sortAlpha }}
{{- $shared := list $model $groups .Chart.Annotations .Values.existingSecret .Values.tlsSecret .Values.head.faultTolerance }}
{{- printf "%s-%s" .Release.Name (toJson $shared | sha256sum | trunc 5) }}
{{- end }}

{{- define "ekiden.rayAddress" -}}
{{ include "ekiden.cluster" . }}-head-svc.{{ .Release.Namespace }}.svc:6379
{{- end }}

{{- define "ekiden.secret" -}}
{{ .Values.existingSecret | default .Release.Name }}
{{- end }}

{{/* ekiden.yaml: the user's config, less its secrets, and with the keys that describe these pods. */}}
{{- define "ekiden.config" -}}
{{- $config := omit (deepCopy .Values.config) "api_keys" "admin_key" }}
{{- range list "host" "port" "routers" "ray_address" "worker_port" "worker_addresses" "chip_resource" "compile_cache" "secrets_file" "cluster_secret" "tls" }}
  {{- if hasKey $config . }}{{ fail (printf "config.%s is set by the chart. Remove it." .) }}{{ end }}
{{- end }}
{{- if and (eq (get $config "runner") "timed") (ne $config.hardware "cpu") }}
  {{- fail "config.runner: timed would hold chips that it does not use. Set config.hardware: cpu." }}
{{- end }}

{{- /* Workers that share a host take the ports from 7000 up. */}}
{{- $addresses := list }}
{{- range until 8 }}
  {{- $addresses = append $addresses (printf "%s-workers.%s.svc:%d" (include "ekiden.cluster" $) $.Release.Namespace (add 7000 .)) }}
{{- end }}
{{- $_ := merge $config (dict "worker_port" 7000 "worker_addresses" $addresses) }}
{{- $_ := merge $config (dict "host" "0.0.0.0" "port" 8000 "routers" 0 "ray_address" (include "ekiden.rayAddress" .)) }}
{{- $_ := merge $config (dict "compile_cache" "/compiled" "secrets_file" "/etc/ekiden/secrets.yaml") }}
{{- if .Values.tlsSecret }}
  {{- $_ := set $config "tls" (dict "cert" "/etc/ekiden/tls.crt" "key" "/etc/ekiden/tls.key" "ca" "/etc/ekiden/ca.crt") }}
{{- end }}
{{- if eq $config.hardware "cpu" }}{{ $_ := set $config "chip_resource" "cpu_devices" }}{{ end }}
{{- range $role, $group := (include "ekiden.topology" . | fromJson).pools }}
  {{- $_ := set $config $role (set (get $config $role | default dict) "node_resource" $group) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* A digest of the keys that a process reads only at its start. */}}
{{- define "ekiden.fixedKeys" -}}
{{- $fixed := omit (include "ekiden.config" . | fromYaml) "autoscale" "slo" "classes" "tenants" "max_queue" }}
{{- range $role := list "prefill" "decode" }}
  {{- $_ := set $fixed $role (omit (get $fixed $role | default dict) "workers" "min_workers" "max_workers") }}
{{- end }}
{{- toJson $fixed | sha256sum | trunc 16 }}
{{- end }}
