{{- if gt (len .Release.Name) 30 }}
  {{- fail "The release's name may have 30 characters at most, since KubeRay makes host names from it." }}
{{- end }}
{{- $name := include "ekiden.cluster" . }}
{{- $revision := include "ekiden.revision" . }}

{{- $live := dict }}
{{- range (lookup "ray.io/v1" "RayCluster" .Release.Namespace "").items }}
  {{- if eq .metadata.name $name }}
    {{- range .spec.workerGroupSpecs }}{{ $_ := set $live .groupName . }}{{ end }}
  {{- else if and (eq (dig "labels" "app.kubernetes.io/instance" "" .metadata) $.Release.Name) (not .metadata.deletionTimestamp) (not $.Values.allowOutage) }}
    {{- fail "Old and new workers cannot serve together after this change (to the model, the slices' shapes, the secrets, or Ray's or Python's version), so all would stop at once. To go ahead, add --set allowOutage=true." }}
  {{- end }}
{{- end }}

{{- /*
Only Ray's autoscaler decides `replicas`. But Kubernetes replaces this list as a whole, so to leave the
field out would reset it. Each group therefore starts from the live one, and takes from the chart
only what has changed. When nothing has, Helm writes nothing.
*/}}
{{- $groups := list }}
{{- range $group := include "ekiden.workerGroups" . | fromYamlArray }}
  {{- $_ := set $group.template.metadata.annotations "ekiden/revision" $revision }}
  {{- $old := get $live $group.groupName | default dict }}
  {{- if eq (dig "template" "metadata" "annotations" "ekiden/revision" "" $old) $revision }}
    {{- $_ := unset $group "template" }}
  {{- end }}
  {{- range $key, $value := $group }}{{ $_ := set $old $key $value }}{{ end }}
  {{- $groups = append $groups $old }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ $name }}
  labels: {{- include "ekiden.labels" . | nindent 4 }}
spec:
  rayVersion: {{ .Chart.Annotations.ray | quote }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    {{- include "ekiden.unprivileged" . | nindent 4 }}
    env:
    {{- include "ekiden.rayEnv" . | nindent 4 }}
    # A launch is rounded down to whole slices, and by default is of 10 hosts at most.
    - {name: AUTOSCALER_MAX_CONCURRENT_LAUNCHES, value: "65536"}
  {{- with .Values.head.faultTolerance }}
  gcsFaultToleranceOptions: {{ toJson . }}
  {{- end }}
  headGroupSpec:
    rayStartParams: {}
    resources: {CPU: "0"}
    template:
      metadata:
        labels: {{- include "ekiden.component" (list . "head") | nindent 10 }}
        annotations:
          ray.io/overwrite-container-cmd: "true"
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        {{- include "ekiden.pod" . | nindent 8 }}
        containers:
        - name: head
          image: {{ include "ekiden.image" (list . "cpu") }}
          command:
          {{- include "ekiden.rayStart" . | nindent 10 }}
          - --head
          - --port=6379
          - --include-dashboard=false
          - --no-monitor  # the autoscaler has a container of its own, which KubeRay adds
          {{- if .Values.head.faultTolerance.redisPassword }}
          - --redis-password=$(REDIS_PASSWORD)
          {{- end }}
          {{- if .Values.head.faultTolerance.redisUsername }}
          - --redis-username=$(REDIS_USERNAME)
          {{- end }}
          - --block
          ports: [{name: gcs-server, containerPort: 6379}]
          resources: {{ toJson .Values.head.resources }}
          startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {tcpSocket: {port: 6379}}
          livenessProbe: {tcpSocket: {port: 6379}, failureThreshold: 12}
          {{- include "ekiden.unprivileged" . | nindent 10 }}
          env:
          {{- include "ekiden.rayEnv" . | nindent 10 }}
  workerGroupSpecs: {{- toYaml $groups | nindent 2 }}
