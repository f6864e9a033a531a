{{/* KubeRay's worker groups, with no word on how many replicas each has. */}}
{{- define "ekiden.workerGroups" -}}
{{- $workers := .Values.workers }}
{{- range $name, $group := (include "ekiden.topology" . | fromJson).groups }}
{{- /* A pool asks for the resource that is named after its group, which keeps it off other shapes. */}}
{{- $chips := dict $name $group.chips (ternary "TPU" "cpu_devices" (hasKey $group "topology")) $group.chips }}
{{- $resources := deepCopy $workers.resources }}
{{- $selector := deepCopy $workers.nodeSelector }}
{{- if $group.topology }}
  {{- $limit := dict "google.com/tpu" (toString $group.chips) }}
  {{- $_ := mergeOverwrite $resources (dict "requests" $limit "limits" $limit) }}
  {{- $_ := set $selector "cloud.google.com/gke-tpu-accelerator" $group.accelerator }}
  {{- $_ := set $selector "cloud.google.com/gke-tpu-topology" $group.topology }}
  {{- if and (eq $group.accelerator "tpu7x") (gt (int $group.hosts) 1) }}
    {{- $_ := merge $selector (dict "cloud.google.com/placement-policy-name" (print "ekiden-" $group.topology)) }}
  {{- end }}
{{- end }}
- groupName: {{ $name }}
  numOfHosts: {{ $group.hosts }}
  idleTimeoutSeconds: {{ int $workers.idleSeconds }}
  rayStartParams: {}
  resources:  # for the autoscaler, which must know them before any pod exists
    CPU: "0"
    {{- range $resource, $count := $chips }}
    {{ $resource }}: {{ quote $count }}
    {{- end }}
  template:
    metadata:
      labels: {{- include "ekiden.component" (list $ "worker") | nindent 8 }}
      annotations:
        ray.io/overwrite-container-cmd: "true"
        {{- include "ekiden.modelAnnotations" $ | nindent 8 }}
    spec:
      {{- include "ekiden.modelPod" $ | nindent 6 }}
      restartPolicy: Never  # to the autoscaler, a pod is one Ray node for life
      terminationGracePeriodSeconds: {{ addf (dig "drain_timeout_s" 60 $.Values.config) 30 | int }}
      nodeSelector: {{ toJson $selector }}
      tolerations: {{ toJson $workers.tolerations }}
      containers:
      - name: worker
        image: {{ include "ekiden.image" (list $ (ternary "tpu" "cpu" (hasKey $group "topology"))) }}
        command:
        {{- include "ekiden.rayStart" $ | nindent 8 }}
        - --address={{ include "ekiden.rayAddress" $ }}
        - {{ print "--resources=" (toJson $chips) | quote }}
        - --node-manager-port=6380
        - --block
        resources: {{ toJson $resources }}
        # SIGTERM goes to Ray, which does not pass it on, so the streams must have left by then.
        lifecycle:
          preStop:
            exec:
              command: [sh, -c, 'ekiden drain --config /etc/ekiden/access.yaml --host "$POD_IP"']
        # These watch Ray. The controller watches the worker, and restarts it within the pod.
        startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 150}
        readinessProbe: {tcpSocket: {port: 6380}}
        livenessProbe: {tcpSocket: {port: 6380}, failureThreshold: 6}
        {{- include "ekiden.modelContainer" $ | nindent 8 }}
        {{- include "ekiden.rayEnv" $ | nindent 8 }}
        - {name: RAY_worker_niceness, value: "0"}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}  # the hook has drained already
        # Ray would send a worker's log only to the controller that started it, which may be long gone.
        - {name: RAY_LOG_TO_STDERR, value: "1"}
        - {name: RAY_LOGGER_LEVEL, value: warning}
        - {name: RAY_BACKEND_LOG_LEVEL, value: warning}
        - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
{{- end }}
{{- end }}

{{/* A worker pod that carries another one is replaced by the rollout. */}}
{{- define "ekiden.revision" -}}
{{- $templates := list }}
{{- range include "ekiden.workerGroups" . | fromYamlArray }}{{ $templates = append $templates .template }}{{ end }}
{{- toJson $templates | sha256sum | trunc 16 }}
{{- end }}
