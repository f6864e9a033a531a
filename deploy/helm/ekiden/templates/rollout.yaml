{{- /* KubeRay leaves running pods alone when their template changes. This Job replaces them, slice by slice. */}}
{{- define "ekiden.rolloutPod" -}}
metadata:
  labels: {{- include "ekiden.component" (list . "rollout") | nindent 4 }}
spec:
  {{- include "ekiden.pod" . | nindent 2 }}
  serviceAccountName: {{ .Release.Name }}-rollout
  restartPolicy: OnFailure
  volumes: {{- include "ekiden.configVolume" . | nindent 2 }}
  containers:
  - name: rollout
    image: {{ include "ekiden.image" (list . "cpu") }}
    command:
    - python
    - -m
    - ekidenctl.rollout
    - --config=/etc/ekiden/access.yaml
    - --account=/var/run/secrets/kubernetes.io/serviceaccount
    - --cluster={{ include "ekiden.cluster" . }}
    - --revision={{ include "ekiden.revision" . }}
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    volumeMounts: [{name: config, mountPath: /etc/ekiden, readOnly: true}]
    {{- include "ekiden.unprivileged" . | nindent 4 }}
{{- end }}
{{- $pod := include "ekiden.rolloutPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-rollout-{{ sha256sum $pod | trunc 8 }}  # so an upgrade ends the last one's Job
  labels: {{- include "ekiden.component" (list . "rollout") | nindent 4 }}
spec:
  template: {{- $pod | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-rollout
  labels: {{- include "ekiden.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-rollout
  labels: {{- include "ekiden.labels" . | nindent 4 }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, delete]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-rollout
  labels: {{- include "ekiden.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-rollout}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name }}-rollout, namespace: {{ .Release.Namespace | quote }}}]
