{{/* One profiler's catalogue as JSON. A mistake fails here, and not later in the operator. */}}
{{- define "gpuprof.catalogue" -}}
{{- $tools := (first .).Values.tools }}
{{- $tool := last . }}
{{- $known := list "version" "image" "path" "architecture" "minDriver" "minComputeCapability" "maxComputeCapability" }}
{{- $catalogue := list }}
{{- range $index, $given := get $tools $tool | default list }}
{{- $place := printf "tools.%s[%d]" $tool $index }}
{{- if not (and (kindIs "map" $given) $given.version $given.image) }}
{{- fail (printf "%s needs a version and an image" $place) }}
{{- end }}
{{- $entry := dict "image" $given.image }}
{{- with $tools.registry }}
{{- /* As for a container runtime, the first part is a host if it has a dot or a port, or is localhost. */}}
{{- $path := regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $given.image "" }}
{{- $_ := set $entry "image" (printf "%s/%s" (trimSuffix "/" .) $path) }}
{{- end }}
{{- range $key, $value := omit $given "image" }}
{{- if not (has $key $known) }}
{{- fail (printf "%s has no field %s; its fields are %s" $place $key (join ", " $known)) }}
{{- else if kindIs "invalid" $value }}
{{- else if eq $key "architecture" }}
{{- if not (has $value (list "amd64" "arm64")) }}
{{- fail (printf "%s.architecture must be amd64 or arm64, and is %v" $place $value) }}
{{- end }}
{{- $_ := set $entry $key $value }}
{{- else if eq $key "minDriver" }}
{{- if not (regexMatch "^[0-9]+$" (toString $value)) }}
{{- fail (printf "%s.minDriver must be a driver branch such as 580, and is %v" $place $value) }}
{{- end }}
{{- $_ := set $entry $key (int $value) }}
{{- else }}
{{- if and (not (has $key (list "version" "path"))) (not (regexMatch "^[0-9]+([.][0-9]+)?$" (toString $value))) }}
{{- fail (printf "%s.%s must be a number such as 8.9, and is %v" $place $key $value) }}
{{- end }}
{{- $_ := set $entry $key (toString $value) }}
{{- end }}
{{- end }}
{{- $catalogue = append $catalogue $entry }}
{{- end }}
{{- toJson $catalogue }}
{{- end }}
