{{/* What the pods have in common. */}}

{{- define "ekiden.labels" -}}
app.kubernetes.io/part-of: ekiden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* It takes the root and a component's name. */}}
{{- define "ekiden.component" -}}
{{ include "ekiden.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* It takes the root and the Dockerfile's target. */}}
{{- define "ekiden.image" -}}
{{- $image := (first .).Values.image }}
{{- printf "%s:%s-%s" $image.repository $image.tag (last .) | quote }}
{{- end }}

{{- define "ekiden.pod" -}}
enableServiceLinks: false
securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ekiden.unprivileged" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "ekiden.rayEnv" -}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- {name: RAY_AUTH_MODE, value: token}
- {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "ekiden.secret" . | quote }}, key: ray-token}}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
{{- end }}

{{/* Ray runs no tasks here and stores no objects. 80 MiB is the least that it accepts. */}}
{{- define "ekiden.rayStart" -}}
- ray
- start
- --node-ip-address=$(POD_IP)
- --num-cpus=0
- --object-store-memory=83886080
- --min-worker-port=0
- --max-worker-port=0
{{- end }}

{{/* The kubelet rewrites a projected volume in running pods, and its files all at once. */}}
{{- define "ekiden.configVolume" -}}
- name: config
  projected:
    sources:
    - configMap: {name: {{ .Release.Name | quote }}}
    - secret: {name: {{ include "ekiden.secret" . | quote }}, items: [{key: secrets.yaml, path: secrets.yaml}]}
    {{- with .Values.tlsSecret }}
    - secret: {name: {{ quote . }}}
    {{- end }}
{{- end }}

{{/* The next three are for pods that read the model: their annotations, their spec, and their container. */}}
{{- define "ekiden.modelAnnotations" -}}
{{- $drivers := list }}
{{- range .Values.volumes }}{{ $drivers = append $drivers (dig "csi" "driver" "" .) }}{{ end -}}
gke-gcsfuse/volumes: {{ has "gcsfuse.csi.storage.gke.io" $drivers | quote }}
{{- end }}

{{- define "ekiden.modelPod" -}}
{{ include "ekiden.pod" . }}
serviceAccountName: {{ .Release.Name | quote }}
automountServiceAccountToken: false
volumes:
{{ include "ekiden.configVolume" . }}
{{- range $name, $source := dict "weights" .Values.volumes.weights "compiled" .Values.volumes.compileCache }}
- {{ merge (dict "name" $name) ($source | default (dict "emptyDir" dict)) | toJson }}
{{- end }}
{{- end }}

{{/* It ends inside `env`, which the caller may add to. */}}
{{- define "ekiden.modelContainer" -}}
{{ include "ekiden.unprivileged" . }}
volumeMounts:
- {name: config, mountPath: /etc/ekiden, readOnly: true}
- {name: weights, mountPath: /weights}
- {name: compiled, mountPath: /compiled}
env:
- {name: HF_HUB_CACHE, value: /weights}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}
