{{/*
From `hardware` and each worker's devices to pods. The rules are those of ekiden/config/topology.py,
and tests/deploy/test_topology.py holds the two together.
*/}}

{{/* `oneHost` maps a worker's chips to the smallest machine that has them: [topology, its chips]. */}}
{{- define "ekiden.chips" -}}
tpu-v5e: &flat
  accelerator: tpu-v5-lite-podslice
  machine: ct5lp-hightpu
  devices: 1
  mostOnOneHost: 8
  oneHost: {1: [1x1, 1], 2: [2x2, 4], 4: [2x2, 4], 8: [2x4, 8]}
  slices: {8: 2x4, 16: 4x4, 32: 4x8, 64: 8x8, 128: 8x16, 256: 16x16}
tpu-v6e:
  <<: *flat
  accelerator: tpu-v6e-slice
  machine: ct6e-standard
tpu-v7:
  accelerator: tpu7x
  machine: tpu7x-standard
  devices: 2
  mostOnOneHost: 4
  oneHost: {1: [2x2x1, 4], 2: [2x2x1, 4], 4: [2x2x1, 4]}
  slices: {8: 2x2x2, 16: 2x2x4, 32: 2x4x4, 64: 4x4x4, 128: 4x4x8, 256: 4x8x8, 512: 8x8x8}
{{- end }}

{{/*
The pods for workers that share a runtime, or else the `obstacle`. It takes `config`, and `sizes`:
each worker's devices, largest first. `chips` is what a pod has, and `used` what the workers take in all.
*/}}
{{- define "ekiden.shape" -}}
{{- $chip := get (include "ekiden.chips" . | fromYaml) .config.hardware }}
{{- $devices := 0 }}
{{- range .sizes }}{{ $devices = add $devices . }}{{ end }}
{{- $perHost := $devices }}
{{- if and $chip (gt $devices (mul $chip.mostOnOneHost $chip.devices)) }}{{ $perHost = mul 4 $chip.devices }}{{ end }}
{{- $perHost = .config.devices_per_host | default $perHost | int64 }}
{{- $hosts := div (add $devices $perHost -1) $perHost }}

{{- $shape := dict }}
{{- $start := 0 }}
{{- range .sizes }}
  {{- $spanned := add1 (sub (div (add $start . -1) $perHost) (div $start $perHost)) }}
  {{- if and (gt $spanned 1) (ne (int64 .) (mul $spanned $perHost)) }}
    {{- $_ := set $shape "obstacle" (printf "a worker of %d devices would straddle hosts of %d. It must fit within a host, or fill whole hosts" (int64 .) $perHost) }}
  {{- end }}
  {{- $start = add $start . }}
{{- end }}
{{- if and (gt $hosts 1) (mod $devices $perHost) }}
  {{- $_ := set $shape "obstacle" (printf "%d devices do not divide into hosts of %d" $devices $perHost) }}
{{- end }}

{{- if not $chip }}
  {{- /* Any CPU pods can work together, so they are not bound into slices. */}}
  {{- $each := div $devices $hosts }}
  {{- $_ := merge $shape (dict "name" (printf "cpu-%d" $each) "hosts" 1 "chips" $each "used" $devices) }}
{{- else }}
  {{- $chips := div $devices $chip.devices }}
  {{- $host := get $chip.oneHost (toString $chips) }}
  {{- if gt $hosts 1 }}
    {{- $host = ternary (list (get $chip.slices (toString $chips)) 4) "" (hasKey $chip.slices (toString $chips)) }}
  {{- end }}
  {{- if mod $devices $chip.devices }}
    {{- $_ := set $shape "obstacle" "a chip is 2 devices, and a process cannot have half of one" }}
  {{- else if not $host }}
    {{- $most := 0 }}
    {{- range keys $chip.slices }}{{ $most = max $most . }}{{ end }}
    {{- $_ := set $shape "obstacle" (printf "no slice has %d chips. The devices must add up to a power of two, at most %d" $chips (mul $most $chip.devices)) }}
  {{- else if and (gt $hosts 1) (ne $perHost (mul 4 $chip.devices)) }}
    {{- $_ := set $shape "obstacle" (printf "a slice of several hosts has %d devices on each, but devices_per_host is %d" (mul 4 $chip.devices) $perHost) }}
  {{- else }}
    {{- $_ := merge $shape (dict "name" (print "tpu-" (first $host)) "hosts" $hosts "chips" (last $host) "used" $chips) }}
    {{- $_ := merge $shape (dict "topology" (first $host) "accelerator" $chip.accelerator "machine" (printf "%s-%vt" $chip.machine (last $host))) }}
  {{- end }}
{{- end }}
{{- toJson $shape }}
{{- end }}

{{/* Each worker's devices in one `ici` group, of which there are as many alike as there can be. */}}
{{- define "ekiden.iciGroup" -}}
{{- if not .prefill.workers }}
  {{- fail "kv_transfer: ici joins prefill workers to decode workers, but prefill.workers is 0." }}
{{- end }}
{{- $count := 1 }}
{{- range untilStep 2 (int (add1 .prefill.workers)) 1 }}
  {{- if not (or (mod $.prefill.workers .) (mod $.decode.workers .)) }}{{ $count = . }}{{ end }}
{{- end }}
{{- $pools := list .prefill .decode }}
{{- if gt .decode.size .prefill.size }}{{ $pools = reverse $pools }}{{ end }}
count: {{ $count }}
sizes:
{{- range $pool := $pools }}
{{- range until (int (div $pool.workers $count)) }}
- {{ $pool.size }}
{{- end }}
{{- end }}
{{- end }}

{{/*
`groups`: KubeRay's worker groups by name, one for each shape. `fewest` and `most` count their slices.
`pools`: the name of each role's group.
*/}}
{{- define "ekiden.topology" -}}
{{- $config := .Values.config }}
{{- $pools := dict }}
{{- range $role := list "prefill" "decode" }}
  {{- $given := get $config $role | default dict }}
  {{- $workers := dig "workers" 1 $given | int64 }}
  {{- $pool := dict "workers" $workers "size" (mul (dig "tensor_parallel" 1 $given) (dig "data_parallel" 1 $given)) }}
  {{- $_ := set $pool "fewest" (dig "min_workers" $workers $given | int64) }}
  {{- $_ := set $pool "most" (dig "max_workers" $workers $given | int64) }}
  {{- if or (lt $workers $pool.fewest) (gt $workers $pool.most) }}
    {{- fail (printf "config.%s: workers must be from min_workers to max_workers." $role) }}
  {{- end }}
  {{- $_ := set $pools $role $pool }}
{{- end }}

{{- $units := list }}
{{- if eq (get $config "kv_transfer") "ici" }}
  {{- $group := include "ekiden.iciGroup" $pools | fromYaml }}
  {{- $each := div $pools.decode.workers $group.count }}
  {{- $units = list (dict "roles" (list "prefill" "decode") "sizes" $group.sizes "fewest" (div $pools.decode.fewest $each) "most" (div $pools.decode.most $each)) }}
{{- else }}
  {{- range $role, $pool := $pools }}
    {{- $units = append $units (dict "roles" (list $role) "sizes" (list $pool.size) "fewest" $pool.fewest "most" $pool.most) }}
  {{- end }}
{{- end }}

{{- $groups := dict }}
{{- $names := dict }}
{{- range $unit := $units }}
  {{- $shape := include "ekiden.shape" (dict "config" $config "sizes" $unit.sizes) | fromJson }}
  {{- /* An empty pool keeps its group, so that its first worker changes no pods. */}}
  {{- if not $shape.obstacle }}
    {{- $group := get $groups $shape.name | default (omit $shape "used") }}
    {{- range $bound := list "fewest" "most" }}
      {{- $slices := divf (mul (get $unit $bound) $shape.used) (mul $shape.chips $shape.hosts) }}
      {{- $_ := set $group $bound (addf (dig $bound 0 $group) $slices) }}
    {{- end }}
    {{- $_ := set $groups $shape.name $group }}
    {{- range $unit.roles }}{{ $_ := set $names . $shape.name }}{{ end }}
  {{- else if or $unit.most (has "decode" $unit.roles) }}
    {{- fail (printf "Cannot place the %s workers (%s devices, hardware %s): %s." (join " and " $unit.roles) (join " + " $unit.sizes) $config.hardware $shape.obstacle) }}
  {{- end }}
{{- end }}
{{- range $groups }}{{ $_ := set . "fewest" (ceil .fewest) }}{{ $_ := set . "most" (ceil .most) }}{{ end }}
{{- toJson (dict "groups" $groups "pools" $names) }}
{{- end }}
