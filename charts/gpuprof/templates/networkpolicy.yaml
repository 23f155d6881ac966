{{- if (.Values.networkPolicy).enabled }}
{{- $ours := dict "matchLabels" (dict "app.kubernetes.io/name" "gpuprof") "matchExpressions" (list (dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "operator" "test"))) }}
{{- $private := dict
  "agent" (dict "port" "files" "from" (list (dict "podSelector" $ours)))
  "operator" (dict "port" "https" "from" .Values.networkPolicy.apiServerFrom) }}
{{- range $component, $rule := $private }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpuprof-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gpuprof.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpuprof, app.kubernetes.io/component: {{ $component }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $rule.port }}}]
      {{- with $rule.from }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: metrics}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
